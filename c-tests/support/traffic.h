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
/* Both processes call it: so many rounds, then a clean disconnect. */
void traffic_with_peer(Peer *peer, End *end, int count);

#endif
