/* Long streams of large messages. */
#include "suite.h"

enum { SLOTS = 8, SLOT_SIZE = 1200 * KIB, LEAST = 520 * KIB };

static End *stream_end(Peer *peer)
{
    End *end = end_new(node_open(), .size = SLOTS * SLOT_SIZE);
    peer_connect(peer, end);
    return end;
}

/* The first of a burst cannot all leave as it is posted, so the others queue behind it. */
static size_t size_of_message(int number)
{
    uint64_t random = settings.seed + number;
    return number % SLOTS == 0 ? SLOT_SIZE : LEAST + random_below(&random, SLOT_SIZE - LEAST + 1);
}

/* The parent sends bursts, each message with contents of its own, and reuses its buffers at once. */
static void stream(Peer *peer, End *end, int bursts)
{
    for (int first = 0; first < bursts * SLOTS; first += SLOTS) {
        trying("the burst from message %d", first);
        for (int slot = 0; slot < SLOTS; slot++)
            if (peer->in_child)
                OK(post(end, RECEIVE, slot * SLOT_SIZE, SLOT_SIZE, first + slot));
            else
                pattern_fill(end->bytes + slot * SLOT_SIZE, size_of_message(first + slot), first + slot);
        peer_meet(peer);
        for (int slot = 0; slot < SLOTS && !peer->in_child; slot++)
            OK(post(end, SEND, slot * SLOT_SIZE, size_of_message(first + slot), first + slot));
        for (int slot = 0; slot < SLOTS; slot++) {
            size_t size = size_of_message(first + slot);
            expect_done(peer->in_child ? end->receives : end->requests, first + slot, size);
            if (peer->in_child)
                HOLDS(end->bytes + slot * SLOT_SIZE, size, first + slot);
            else
                memset(end->bytes + slot * SLOT_SIZE, 0, size);
        }
    }
    peer_meet(peer);
}

CASE(stream_arrives_whole_and_leaves_nothing_behind)
{
    Peer peer;
    peer_fork(&peer);
    End *end = stream_end(&peer);
    /* There the first large transfer opens an endpoint, which the adapter keeps. */
    if (on(OFI))
        stream(&peer, end, 1);
    int descriptors = count_descriptors();
    stream(&peer, end, rounds(16, 400));
    EVENTUALLY(count_descriptors() <= descriptors);
    peer_meet(&peer);
    peer_finish(&peer);
}

/* What the peer has not read yet must not change, however much is sent after it. */
CASE(stream_to_a_stuttering_peer_arrives_whole)
{
    Peer peer;
    peer_fork(&peer);
    End *end = stream_end(&peer);
    peer_start_stuttering(&peer, 3 * MILLISECOND, 2 * MILLISECOND);
    stream(&peer, end, rounds(16, 400));
    peer_end_stuttering(&peer);
    peer_meet(&peer);
    peer_finish(&peer);
}

CASE(stream_is_not_disturbed_by_signals)
{
    Peer peer;
    peer_fork(&peer);
    End *end = stream_end(&peer);
    if (!peer.in_child)
        start_signal_storm(100);
    stream(&peer, end, rounds(16, 400));
    CHECK(peer.in_child || signals_taken > 0);
    peer_meet(&peer);
    peer_finish(&peer);
}

/* Every 16 MiB shm tries chunks, so that a message changes its route midway. */
EXCLUDE(stream_of_each_operation_survives_changes_of_route, TCP | VERBS, "they have one route");
CASE(stream_of_each_operation_survives_changes_of_route)
{
    Pair pair = pair_new(.size = 3 * MIB);
    uint64_t random = settings.seed;
    for (Operation operation = SEND; operation <= READ; operation++)
        for (int round = 0; round < rounds(60, 2000); round++) {
            size_t offset = random_below(&random, PAGE), size = 128 * KIB + random_below(&random, 2500 * KIB);
            trying("%s of %zu bytes at %zu", operation_names[operation], size, offset);
            transfer(pair.a, pair.b, operation, offset, size);
        }
}

enum { DEEP = 2000, DEEP_SLOT = 64 };

/* Now and then one is too long for a slot of shm's ring, which takes far fewer than these. */
static size_t size_in_deep_queue(int number)
{
    return number % 700 == 699 ? DEEP_SLOT : 1 + number % 32;
}

EXCLUDE(stream_that_waits_in_a_deep_queue_arrives_in_order_or_not_at_all, VERBS, "each retry takes a millisecond");
CASE(stream_that_waits_in_a_deep_queue_arrives_in_order_or_not_at_all)
{
    for (int receives = DEEP; receives > 0; receives -= DEEP - 300) {
        trying("%d receives", receives);
        Pair pair = pair_new(.size = DEEP * DEEP_SLOT, .depth = DEEP, .evd_length = DEEP);
        for (int number = 0; number < DEEP; number++) {
            pattern_fill(pair.a->bytes + number * DEEP_SLOT, DEEP_SLOT, number);
            OK(post(pair.a, SEND, number * DEEP_SLOT, size_in_deep_queue(number), number));
        }
        for (int number = 0; number < receives; number++)
            OK(post(pair.b, RECEIVE, number * DEEP_SLOT, DEEP_SLOT, number));
        /* The sender makes no call meanwhile. */
        for (int number = 0; number < receives; number++) {
            size_t size = size_in_deep_queue(number);
            expect_done(pair.b->receives, number, size);
            HOLDS(pair.b->bytes + number * DEEP_SLOT, size, number);
        }
        OK(dat_ep_disconnect(pair.a->ep, DAT_CLOSE_ABRUPT_FLAG));
        EQUAL(expect_all_complete(pair.a->requests, DEEP), receives);
    }
}
