/*
 * Seeded sends, writes and reads of random sizes, in both directions at once, all checked.
 * Both sides follow the same plan in rounds. Each posts the receives for the next round before the
 * sends of this one, and a round ends with a send, so a send always finds its receive.
 */
#ifndef TRAFFIC_H
#define TRAFFIC_H

#include "suite.h"

typedef struct {
    End *end;
    uint64_t seed;
    int side;
    uint64_t round;
    uint64_t receives_posted, receives_done, requests_posted, requests_done;
    bool receives_failed, requests_failed;
    uint64_t bytes_checked;
} Traffic;

/* The buffer that an End needs for messages of up to `largest` bytes. */
size_t traffic_size(size_t largest);
/* Call on both sides, with the same seed, before either starts a round. `side` is 0 or 1. */
Traffic traffic_start(End *end, uint64_t seed, int side);
/* Returns false once an operation has failed. */
bool traffic_round(Traffic *traffic);
/* After the connection has ended: everything posted completes, once and in order. */
void traffic_drain(Traffic *traffic);
/* Both processes call it: so many rounds, then a clean disconnect. Returns the bytes checked. */
uint64_t traffic_with_seed(Peer *peer, End *end, int count, uint64_t seed);
#define traffic_with_peer(peer, end, count) traffic_with_seed(peer, end, count, settings.seed)
/*
 * Forks a peer, and kills it at a seeded moment of the handshake or of the traffic that follows.
 * Checks that the survivor hears of it and that everything completes. Returns the bytes checked.
 */
uint64_t survive_a_kill(Node *node, uint64_t seed);

#endif
