/* A completion is true, whatever either side does next. */
#include "suite.h"

#include <sys/wait.h>

typedef enum { GRACEFUL, ABRUPT, CLOSE, EXIT, QUICK_EXIT, WAYS } Way;

static _Noreturn void leave_by(Way way, End *end)
{
    if (way == QUICK_EXIT)
        _exit(EXIT_SUCCESS);
    if (way == EXIT)
        exit(EXIT_SUCCESS);
    if (way != CLOSE) {
        OK(dat_ep_disconnect(end->ep, way == ABRUPT ? DAT_CLOSE_ABRUPT_FLAG : DAT_CLOSE_GRACEFUL_FLAG));
        expect_ended(end);
    }
    leave();
}

/* Exiting with an adapter open leaks by design. */
static Way way_of(int round)
{
    return round % (settings.valgrind ? EXIT : WAYS);
}

/* Writes come the other way meanwhile, so that the sender leaves with bytes unread. */
CASE(completed_sends_arrive_though_their_sender_leaves)
{
    enum { COUNT = 16, SIZE = 64 * KIB };
    for (int round = 0; round < rounds(10, 400); round++) {
        Peer peer;
        End *end = fork_connected(&peer, .size = (COUNT + 1) * SIZE);
        trying("round %d", round);
        for (int i = 0; i < COUNT && !peer.in_child; i++)
            OK(post(end, RECEIVE, i * SIZE, SIZE, i));
        peer_meet(&peer);
        if (peer.in_child) {
            pattern_fill(end->bytes, COUNT * SIZE, round);
            for (int i = 0; i < COUNT; i++)
                OK(post(end, SEND, i * SIZE, SIZE, i));
            EQUAL(expect_all_complete(end->requests, COUNT), COUNT);
            leave_by(way_of(round), end);
        }
        for (int i = 0; i < COUNT; i++) {
            OK(post(end, WRITE, COUNT * SIZE, SIZE, i));
            expect_done(end->receives, i, SIZE);
        }
        HOLDS(end->bytes, COUNT * SIZE, round);
        peer_finish(&peer);
        nodes_close();
    }
}

CASE(send_completes_only_once_it_has_a_receive)
{
    Pair pair = pair_new();
    pattern_fill(pair.a->bytes, 2000, 1);
    OK(post(pair.a, SEND, 0, 1000, 0));
    OK(post(pair.a, SEND, 1000, 1000, 1));
    for (int i = 0; i < 2; i++) {
        expect_quiet(pair.a->requests);
        OK(post(pair.b, RECEIVE, i * 1000, 1000, i));
        expect_done(pair.a->requests, i, 1000);
        HOLDS(pair.b->bytes, (i + 1) * 1000, 1);
        expect_done(pair.b->receives, i, 1000);
    }
}

static const size_t sizes[] = {64, 16 * KIB, 300 * KIB};

/* The target hears of it through a pipe, and makes no call for a write. */
CASE(completed_request_is_visible_by_another_route)
{
    Peer peer;
    End *end = fork_connected(&peer, .size = MIB);
    for (int round = 0; round < rounds(60, 3000); round++) {
        size_t size = sizes[round % COUNT_OF(sizes)];
        Operation operation = round % 4 ? WRITE : SEND;
        trying("round %d", round);
        if (peer.in_child && operation == SEND)
            OK(post(end, RECEIVE, 0, size, round));
        peer_meet(&peer);
        if (!peer.in_child) {
            pattern_fill(end->bytes, size, round);
            OK(post(end, operation, 0, size, round));
            expect_done(end->requests, round, size);
        }
        peer_meet(&peer);
        HOLDS(end->bytes, size, round);
        if (peer.in_child && operation == SEND)
            expect_done(end->receives, round, size);
    }
    peer_finish(&peer);
}

CASE(send_fills_its_receive_while_the_target_watches_the_last_byte)
{
    Peer peer;
    End *end = fork_connected(&peer, .size = MIB);
    for (int round = 0; round < rounds(12, 600); round++) {
        size_t size = sizes[round % COUNT_OF(sizes)] + round % 8;
        uint8_t *last = end->bytes + size - 1;
        trying("round %d", round);
        *last = !peer.in_child;
        if (peer.in_child)
            OK(post(end, RECEIVE, 0, size, round));
        peer_meet(&peer);
        if (peer.in_child) {
            EVENTUALLY(__atomic_load_n(last, __ATOMIC_ACQUIRE));
            HAS_LANDED(end->bytes, size - 1, round);
        } else {
            pattern_fill(end->bytes, size - 1, round);
            OK(post(end, SEND, 0, size, round));
        }
        expect_done(peer.in_child ? end->receives : end->requests, round, size);
    }
    peer_finish(&peer);
}

enum { LATE = 100 };

/* The sends wait while their target polls. It then posts all their receives, and takes no completion. */
static Pair post_receives_late(size_t size)
{
    Pair pair = pair_new(.size = MIB, .depth = LATE, .evd_length = 2 * LATE);
    pattern_fill(pair.a->bytes, LATE * size, 1);
    for (int i = 0; i < LATE; i++)
        OK(post(pair.a, SEND, i * size, size, i));
    for (int64_t until = now() + QUIET_TIME; now() < until;)
        expect_empty(pair.b->receives);
    for (int i = 0; i < LATE; i++)
        OK(post(pair.b, RECEIVE, i * size, size, i));
    return pair;
}

CASE(send_fills_its_receive_that_comes_late_with_no_further_call)
{
    Pair pair = post_receives_late(8);
    EQUAL(expect_all_complete(pair.a->requests, LATE), LATE);
    HOLDS(pair.b->bytes, LATE * 8, 1);
    EQUAL(expect_all_complete(pair.b->receives, LATE), LATE);
}

EXCLUDE(disconnect_fills_the_receives_that_sends_were_waiting_for, TCP | VERBS, "the sends may have yet to arrive");
CASE(disconnect_fills_the_receives_that_sends_were_waiting_for)
{
    /* The second size takes two slots of shm's ring. */
    for (size_t size = 8; size < 10 * KIB; size += 9 * KIB) {
        Pair pair = post_receives_late(size);
        OK(dat_ep_disconnect(pair.b->ep, DAT_CLOSE_GRACEFUL_FLAG));
        EQUAL(expect_all_complete(pair.b->receives, LATE), LATE);
        HOLDS(pair.b->bytes, LATE * size, 1);
        EQUAL(expect_all_complete(pair.a->requests, LATE), LATE);
    }
}

/* Answering first makes a transport hope that its acknowledgement can ride on another answer. */
static void leave_after_a_receive(int round, int flags)
{
    enum { SIZE = 64, ANSWERS = 3 };
    Peer peer;
    End *end = fork_connected(&peer);
    trying("round %d", round);
    for (int i = 0; i < ANSWERS + peer.in_child; i++)
        OK(post(end, RECEIVE, SIZE, SIZE, i));
    peer_meet(&peer);
    for (int i = 0; peer.in_child; i++) {
        EQUAL(poll_event(end->receives).event_data.dto_completion_event_data.status, DAT_DTO_SUCCESS);
        HOLDS(end->bytes + SIZE, SIZE, i);
        if (i == ANSWERS)
            leave_by(way_of(round), end);
        OK(post_flagged(end, SEND, 0, SIZE, i, DAT_COMPLETION_SUPPRESS_FLAG));
    }
    for (int i = 0; i <= ANSWERS; i++) {
        pattern_fill(end->bytes, SIZE, i);
        OK(post_flagged(end, SEND, 0, SIZE, i, flags));
        if (!flags)
            expect_done(end->requests, i, SIZE);
        if (i < ANSWERS)
            expect_done(end->receives, i, SIZE);
    }
    expect_ended(end);
    expect_empty(end->requests);
    peer_finish(&peer);
    nodes_close();
}

CASE(received_send_succeeds_though_its_receiver_leaves)
{
    for (int round = 0; round < rounds(15, 500); round++)
        leave_after_a_receive(round, 0);
}

CASE(received_suppressed_send_is_not_flushed)
{
    for (int round = 0; round < rounds(10, 500); round++)
        if (way_of(round) != QUICK_EXIT)
            leave_after_a_receive(round, DAT_COMPLETION_SUPPRESS_FLAG);
}

EXCLUDE(send_behind_reads_arrives_though_its_sender_exits, TCP | VERBS,
        "only on shm does a request outlive its sender");
EXCLUDE(send_behind_reads_arrives_though_its_sender_exits, VALGRIND, "it exits with an adapter open");
CASE(send_behind_reads_arrives_though_its_sender_exits)
{
    for (int round = 0; round < rounds(6, 200); round++) {
        size_t size = round % 2 ? 256 * KIB : 4 * MIB;
        Peer peer;
        End *end = fork_connected(&peer, .size = size + 8);
        trying("round %d", round);
        if (peer.in_child)
            pattern_fill(end->bytes + size, 8, round);
        else
            OK(post(end, RECEIVE, size, 8, 0));
        peer_meet(&peer);
        if (peer.in_child) {
            OK(post(end, READ, 0, size, 0));
            OK(post(end, SEND, size, 8, 1));
            leave_by(QUICK_EXIT, end);
        }
        expect_done(end->receives, 0, 8);
        HOLDS(end->bytes + size, 8, round);
        peer_finish(&peer);
        nodes_close();
    }
}

CASE(refused_request_fails_and_those_before_it_succeed)
{
    for (int round = 0; round < 2 * COUNT_OF(sizes); round++) {
        size_t size = sizes[round / 2];
        Operation operation = round % 2 ? WRITE : SEND;
        Pair pair = pair_new(.size = 3 * size);
        trying("a %s of %zu bytes", operation_names[operation], size);
        pattern_fill(pair.a->bytes, 3 * size, round);
        OK(post(pair.b, RECEIVE, size, size, 0));
        OK(post(pair.b, RECEIVE, 2 * size, size - 1, 1));
        DAT_LMR_TRIPLET local = local_part(&pair.a->near, 0, size);
        DAT_RMR_TRIPLET overrun = remote_part(&pair.a->far, 2 * size + 1, size);
        OK(post_flagged(pair.a, WRITE, 0, size, 0, DAT_COMPLETION_SUPPRESS_FLAG));
        OK(post(pair.a, SEND, size, size, 1));
        OK(post_segments(pair.a, operation, 1, &local, &overrun, 2, DAT_COMPLETION_SUPPRESS_FLAG));
        OK(post(pair.a, WRITE, 2 * size, size, 3));
        expect_done(pair.a->requests, 1, size);
        expect_status(pair.a->requests, 2,
                      operation == WRITE ? DAT_DTO_ERR_REMOTE_ACCESS : DAT_DTO_ERR_REMOTE_RESPONDER);
        expect_status(pair.a->requests, 3, DAT_DTO_ERR_FLUSHED);
        expect_connection(pair.a, BROKEN);
        HOLDS(pair.b->bytes, 2 * size, round);
        if (operation == WRITE)
            ALL_BYTES(pair.b->bytes + 2 * size, size, 0);
        nodes_close();
    }
}

/* Either the send has no receive until its sender has gone, or its receiver is stopped until then. */
static void withdraw_a_send(bool has_receive)
{
    Peer peer;
    End *end = fork_connected(&peer);
    if (peer.in_child && has_receive)
        OK(post(end, RECEIVE, 0, 64, 0));
    peer_meet(&peer);
    int arrivals;
    if (peer.in_child) {
        peer_meet(&peer);
        if (!has_receive)
            OK(post(end, RECEIVE, 0, 64, 0));
        expect_connection(end, DISCONNECTED);
        arrivals = expect_all_complete(end->receives, 1);
        peer_put(&peer, &arrivals, sizeof arrivals);
        leave();
    }
    if (has_receive)
        peer_stop(&peer);
    OK(post(end, SEND, 0, 64, 0));
    OK(dat_ep_disconnect(end->ep, DAT_CLOSE_ABRUPT_FLAG));
    expect_connection(end, DISCONNECTED);
    CHECK(!kill(peer.pid, SIGCONT));
    peer_meet(&peer);
    peer_get(&peer, &arrivals, sizeof arrivals);
    EQUAL(expect_all_complete(end->requests, 1), arrivals);
    peer_finish(&peer);
}

CASE(flushed_send_does_not_meet_a_later_receive)
{
    withdraw_a_send(false);
}

CASE(flushed_send_does_not_reach_a_peer_that_was_stopped)
{
    withdraw_a_send(true);
}

EXCLUDE(suppressed_requests_that_have_left_do_not_fill_the_queue, SHM | AUTO | VERBS | FABRIC_ON_VERBS,
        "only on tcp do they leave long before they are acknowledged");
CASE(suppressed_requests_that_have_left_do_not_fill_the_queue)
{
    enum { COUNT = 500 };
    Peer peer;
    End *end = fork_connected(&peer, .depth = 2);
    if (!peer.in_child) {
        peer_stop(&peer);
        pattern_fill(end->bytes, 8 * COUNT, 1);
        for (int i = 0; i < COUNT; i++)
            OK(post_flagged(end, WRITE, 8 * i, 8, i, i < COUNT - 1 ? DAT_COMPLETION_SUPPRESS_FLAG : 0));
        expect_quiet(end->requests);
        CHECK(!kill(peer.pid, SIGCONT));
        expect_done(end->requests, COUNT - 1, 8);
    }
    peer_meet(&peer);
    HOLDS(end->bytes, 8 * COUNT, 1);
    peer_finish(&peer);
}

/* More is queued than any socket holds, with a read before it and one behind. */
CASE(stopped_peer_outlasts_the_time_limit)
{
    const int count = on(VERBS) ? 2 : 16;
    Peer peer;
    setenv("UDAPL_TCP_TIMEOUT", "1", 1);
    End *end = fork_connected(&peer, .size = 2 * MIB);
    pattern_fill(end->bytes + peer.in_child * MIB, MIB, peer.in_child);
    for (int i = 1; i <= count && peer.in_child; i++)
        OK(post(end, RECEIVE, 0, MIB, i));
    peer_meet(&peer);
    if (!peer.in_child) {
        peer_stop(&peer);
        for (int i = 0; i < count + 2; i++)
            OK(i % (count + 1) ? post(end, SEND, 0, MIB, i) : post(end, READ, MIB, MIB, i));
        nap(on(TCP) ? rounds(2, 200) * SECOND : QUIET_TIME);
        expect_empty(end->connection);
        CHECK(!kill(peer.pid, SIGCONT));
        EQUAL(expect_all_complete(end->requests, count + 2), count + 2);
    }
    /* The child waits here, since a stop would use up its patience for an event. */
    peer_meet(&peer);
    for (int i = 1; i <= count && peer.in_child; i++)
        expect_done(end->receives, i, MIB);
    HOLDS(end->bytes, MIB, 0);
    HOLDS(end->bytes + MIB, MIB, 1);
    peer_finish(&peer);
}

EXCLUDE(sends_that_wait_do_not_swell_their_target, VERBS, "the device holds none");
EXCLUDE(sends_that_wait_do_not_swell_their_target, FABRIC_ON_SHM, "the provider makes a pool of 4 MiB meanwhile");
EXCLUDE(sends_that_wait_do_not_swell_their_target, VALGRIND, "valgrind's own memory grows");
CASE(sends_that_wait_do_not_swell_their_target)
{
    enum { COUNT = 16 };
    Peer peer;
    End *end = fork_connected(&peer, .size = MIB + PAGE);
    pattern_fill(end->bytes, MIB, peer.in_child);
    long before = proc_number("/proc/self/status", "RssAnon:", 10);
    peer_meet(&peer);
    for (int i = 0; i < COUNT && peer.in_child; i++)
        OK(post(end, SEND, 0, MIB, i));
    peer_meet(&peer);
    if (peer.in_child) {
        EQUAL(expect_all_complete(end->requests, COUNT), COUNT);
    } else {
        /* The answer to a read comes behind all that the peer could send. */
        nap(QUIET_TIME);
        OK(post(end, READ, MIB, PAGE, 0));
        expect_done(end->requests, 0, PAGE);
        AT_MOST(proc_number("/proc/self/status", "RssAnon:", 10) - before, 2 * KIB);
        for (int i = 0; i < COUNT; i++) {
            OK(post(end, RECEIVE, 0, MIB, i));
            expect_done(end->receives, i, MIB);
        }
        HOLDS(end->bytes, MIB, 1);
    }
    peer_meet(&peer);
    peer_finish(&peer);
}
