/* Event dispatchers. */
#include "suite.h"

static DAT_EVD_PARAM evd_param(DAT_EVD_HANDLE evd)
{
    DAT_EVD_PARAM param;
    OK(dat_evd_query(evd, DAT_EVD_FIELD_ALL, &param));
    return param;
}

CASE(evd_takes_any_mix_of_streams)
{
    static const int streams[] = {DAT_EVD_SOFTWARE_FLAG,   DAT_EVD_CR_FLAG,       DAT_EVD_DTO_FLAG,
                                  DAT_EVD_CONNECTION_FLAG, DAT_EVD_RMR_BIND_FLAG, DAT_EVD_ASYNC_FLAG};
    Node *node = node_open();
    for (int choice = 1; choice < 1 << COUNT_OF(streams); choice++) {
        int flags = 0;
        for (int i = 0; i < COUNT_OF(streams); i++)
            flags |= choice >> i & 1 ? streams[i] : 0;
        trying("flags %#x", flags);
        DAT_EVD_HANDLE evd = evd_new(node, 10, flags);
        DAT_EVD_PARAM param = evd_param(evd);
        EQUAL(param.evd_flags, flags);
        EQUAL(param.ia_handle, node->ia);
        EQUAL(param.cno_handle, DAT_HANDLE_NULL);
        AT_LEAST(param.evd_qlen, 10);
        OK(dat_evd_free(evd));
    }
}

CASE(evd_serves_a_whole_connection_alone)
{
    Node *node = node_open();
    DAT_EVD_HANDLE evd = evd_new(node, 32, DAT_EVD_DEFAULT_FLAG | DAT_EVD_SOFTWARE_FLAG);
    node->requests = evd;
    End *a = end_new(node_open()), *b = end_new(node, .receives = evd, .requests = evd, .connection = evd);
    ends_connect(a, b);
    expect_working(a, b);
    OK(post_software(evd, 7));
    expect_software(evd, 7);

    /* On one dispatcher, successful completions come before the disconnection. */
    pattern_fill(a->bytes, 50, 1);
    OK(post(b, RECEIVE, 0, 50, 1));
    OK(post(a, SEND, 0, 50, 2));
    OK(dat_ep_disconnect(a->ep, DAT_CLOSE_GRACEFUL_FLAG));
    nap(QUIET_TIME);
    expect_done(evd, 1, 50);
    HOLDS(b->bytes, 50, 1);
    expect_connection(b, DISCONNECTED);
}

/* Programs compare these with ==, so the error class matters. */
CASE(evd_empty_and_timeout_codes_match_the_reference)
{
    Node *node = node_open();
    End *end = end_new(node);
    DAT_EVD_HANDLE others[] = {evd_new(node, 4, DAT_EVD_CR_FLAG), end->connection, node->async};
    DAT_CNO_HANDLE cno;
    DAT_EVENT event;
    DAT_COUNT more;
    RETURNS(dat_evd_dequeue(end->receives, &event), DAT_QUEUE_EMPTY);
    RETURNS(dat_evd_dequeue(end->requests, &event), DAT_QUEUE_EMPTY);
    RETURNS(dat_evd_wait(end->receives, MILLISECOND, 1, &event, &more), DAT_TIMEOUT_EXPIRED);
    for (int i = 0; i < COUNT_OF(others); i++) {
        RETURNS(dat_evd_dequeue(others[i], &event), DAT_CLASS_ERROR | DAT_QUEUE_EMPTY);
        RETURNS(dat_evd_wait(others[i], MILLISECOND, 1, &event, &more),
                DAT_CLASS_ERROR | DAT_TIMEOUT_EXPIRED);
    }
    OK(dat_cno_create(node->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_modify_cno(end->receives, cno));
    RETURNS(dat_evd_dequeue(end->receives, &event), DAT_QUEUE_EMPTY);
    RETURNS(dat_evd_wait(end->receives, MILLISECOND, 1, &event, &more),
            DAT_CLASS_ERROR | DAT_TIMEOUT_EXPIRED);
}

CASE(evd_wait_lasts_its_timeout_and_takes_nothing)
{
    DAT_EVD_HANDLE evd = evd_new(node_open(), 8, DAT_EVD_SOFTWARE_FLAG);
    DAT_EVENT event;
    DAT_COUNT more = -1;
    FAILS(dat_evd_wait(evd, 0, 1, &event, &more), DAT_TIMEOUT_EXPIRED);
    EQUAL(more, 0);
    OK(post_software(evd, 1));
    OK(post_software(evd, 2));
    int64_t start = now();
    FAILS(dat_evd_wait(evd, 50 * MILLISECOND, 3, &event, &more), DAT_TIMEOUT_EXPIRED);
    AT_LEAST(now() - start, 50 * MILLISECOND);
    EQUAL(more, 2);
    OK(dat_evd_wait(evd, 0, 2, &event, &more));
    EQUAL(event.event_data.software_event_data.pointer, 1);
    EQUAL(more, 1);
}

CASE(evd_threshold_counts_completions)
{
    Pair pair = pair_new();
    Waiter waiter;
    for (int i = 0; i < 4; i++)
        OK(post(pair.b, RECEIVE, i * 8, 8, i));
    pattern_fill(pair.a->bytes, 32, 1);
    waiter_start(&waiter, pair.b->receives, 4);
    for (int i = 0; i < 4; i++) {
        CHECK(still_waiting(&waiter));
        OK(post(pair.a, SEND, i * 8, 8, i));
    }
    OK(waiter_result(&waiter));
    EQUAL(waiter.event.event_data.dto_completion_event_data.user_cookie.as_64, 0);
    HOLDS(pair.b->bytes, 32, 1);
    for (int i = 1; i < 4; i++)
        expect_done(pair.b->receives, i, 8);
}

CASE(evd_threshold_must_fit_the_queue)
{
    DAT_EVD_HANDLE evd = evd_new(node_open(), 8, DAT_EVD_SOFTWARE_FLAG);
    int length = evd_param(evd).evd_qlen, bad[] = {0, -1, INT_MIN, length + 1, INT_MAX};
    DAT_EVENT event;
    DAT_COUNT more;
    for (int i = 0; i < COUNT_OF(bad); i++)
        FAILS(dat_evd_wait(evd, 0, bad[i], &event, &more), DAT_INVALID_PARAMETER);
    FAILS(dat_evd_wait(evd, 0, length, &event, &more), DAT_TIMEOUT_EXPIRED);
}

CASE(evd_software_events_keep_order_and_fill_the_queue)
{
    Node *node = node_open();
    DAT_EVD_HANDLE evd = evd_new(node, 5, DAT_EVD_SOFTWARE_FLAG);
    int length = evd_param(evd).evd_qlen;
    for (int i = 0; i < length; i++)
        OK(post_software(evd, i));
    FAILS(post_software(evd, 99), DAT_QUEUE_FULL);
    for (int i = 0; i < length; i++)
        expect_software(evd, i);
    expect_empty(evd);
    expect_empty(node->async);
    FAILS(dat_evd_post_se(evd, &(DAT_EVENT){.event_number = DAT_DTO_COMPLETION_EVENT}),
          DAT_INVALID_PARAMETER);
}

CASE(evd_has_one_waiter_whom_a_software_event_wakes)
{
    Node *node = node_open();
    DAT_EVD_HANDLE evd = evd_new(node, 8, DAT_EVD_DTO_FLAG | DAT_EVD_SOFTWARE_FLAG);
    DAT_EVENT event;
    DAT_COUNT more;
    Waiter waiter;
    ends_connect(end_new(node_open()), end_new(node, .receives = evd));
    waiter_start(&waiter, evd, 1);
    FAILS(dat_evd_wait(evd, 0, 1, &event, &more), DAT_INVALID_STATE);
    FAILS(dat_evd_dequeue(evd, &event), DAT_INVALID_STATE);
    OK(post_software(evd, 5));
    OK(waiter_result(&waiter));
    EQUAL(waiter.event.event_data.software_event_data.pointer, 5);
}

CASE(evd_unwaitable_ends_and_refuses_waits)
{
    Pair pair = pair_new();
    DAT_EVD_HANDLE evd = pair.b->receives;
    DAT_EVENT event;
    DAT_COUNT more;
    Waiter waiter;
    waiter_start(&waiter, evd, 1);
    OK(dat_evd_set_unwaitable(evd));
    FAILS(waiter_result(&waiter), DAT_INVALID_STATE);
    OK(dat_evd_set_unwaitable(evd));
    CHECK(evd_param(evd).evd_state & DAT_EVD_STATE_UNWAITABLE);

    OK(post(pair.b, RECEIVE, 0, 8, 1));
    OK(post(pair.a, SEND, 0, 8, 1));
    expect_done(pair.a->requests, 1, 8);
    FAILS(dat_evd_wait(evd, SECOND, 1, &event, &more), DAT_INVALID_STATE);
    EQUAL(poll_event(evd).event_data.dto_completion_event_data.user_cookie.as_64, 1);

    OK(dat_evd_clear_unwaitable(evd));
    CHECK(evd_param(evd).evd_state & DAT_EVD_STATE_WAITABLE);
    expect_working(pair.a, pair.b);
}

CASE(evd_unwaitable_ends_a_wait_even_if_cleared_at_once)
{
    DAT_EVD_HANDLE evd = evd_new(node_open(), 8, DAT_EVD_DTO_FLAG);
    Waiter waiter;
    waiter_start(&waiter, evd, 1);
    OK(dat_evd_set_unwaitable(evd));
    OK(dat_evd_clear_unwaitable(evd));
    FAILS(waiter_result(&waiter), DAT_INVALID_STATE);
}

CASE(evd_free_aborts_its_waiter_and_discards_events)
{
    DAT_EVD_HANDLE evd = evd_new(node_open(), 8, DAT_EVD_SOFTWARE_FLAG | DAT_EVD_DTO_FLAG);
    Waiter waiter;
    OK(post_software(evd, 1));
    waiter_start(&waiter, evd, 2);
    OK(dat_evd_free(evd));
    FAILS(waiter_result(&waiter), DAT_ABORT);
}

CASE(evd_cannot_be_freed_while_in_use)
{
    Node *node = node_open();
    End *end = end_new(node);
    node_listen(node);
    FAILS(dat_evd_free(end->receives), DAT_INVALID_STATE);
    FAILS(dat_evd_free(end->requests), DAT_INVALID_STATE);
    FAILS(dat_evd_free(end->connection), DAT_INVALID_STATE);
    FAILS(dat_evd_free(node->requests), DAT_INVALID_STATE);
    end_free(end);
    OK(dat_psp_free(node->psp));
    OK(dat_evd_free(node->requests));
}

CASE(evd_resize_keeps_what_is_queued)
{
    DAT_EVD_HANDLE evd = evd_new(node_open(), 4, DAT_EVD_SOFTWARE_FLAG);
    for (int i = 0; i < 4; i++)
        OK(post_software(evd, i));
    FAILS(dat_evd_resize(evd, 3), DAT_INVALID_STATE);
    OK(dat_evd_resize(evd, 100));
    AT_LEAST(evd_param(evd).evd_qlen, 100);
    for (int i = 4; i < 100; i++)
        OK(post_software(evd, i));
    for (int i = 0; i < 100; i++)
        expect_software(evd, i);
    OK(dat_evd_resize(evd, 2));
}

CASE(evd_resizes_while_in_use)
{
    Pair pair = pair_new(.evd_length = 16);
    pattern_fill(pair.a->bytes, 6400, 1);
    for (int i = 0; i < 64; i++)
        OK(post(pair.b, RECEIVE, i * 100, 100, i));
    for (int i = 0; i < 64; i++) {
        if (i % 8 == 7) {
            OK(dat_evd_resize(pair.a->requests, 40 * i));
            OK(dat_evd_resize(pair.b->receives, 40 * i));
        }
        OK(post(pair.a, SEND, i * 100, 100, i));
    }
    EQUAL(expect_all_complete(pair.a->requests, 64), 64);
    EQUAL(expect_all_complete(pair.b->receives, 64), 64);
    HOLDS(pair.b->bytes, 6400, 1);
    expect_empty(pair.b->node->async);
}

CASE(evd_overflow_is_reported_once_and_loses_nothing)
{
    Pair pair = pair_new(.evd_length = 4);
    Node *node = pair.b->node;
    AT_MOST(evd_param(pair.b->receives).evd_qlen, 32);
    for (int i = 0; i < 64; i++)
        OK(post(pair.b, RECEIVE, 0, 8, i));
    ends_part(pair.b, pair.a);
    DAT_EVENT event = expect_event(node->async, DAT_ASYNC_ERROR_EVD_OVERFLOW);
    EQUAL(event.event_data.asynch_error_event_data.dat_handle, pair.b->receives);
    EQUAL(event.event_data.asynch_error_event_data.reason, DAT_EVD_OVERFLOW_ERROR);
    EQUAL(expect_all_complete(pair.b->receives, 64), 0);
    expect_quiet(node->async);
}

/* dtestcm puts all of its endpoints on one-entry dispatchers. */
CASE(evd_of_one_entry_serves_many_endpoints)
{
    enum { COUNT = 20 };
    Node *node = node_open(), *other = node_open();
    DAT_EVD_HANDLE evd = evd_new(node, 1, DAT_EVD_DTO_FLAG);
    End *ends[COUNT], *peers[COUNT];
    for (int i = 0; i < COUNT; i++) {
        ends[i] = end_new(node, .receives = evd, .requests = evd, .size = PAGE);
        ends_connect(peers[i] = end_new(other, .size = PAGE), ends[i]);
    }
    for (int i = 0; i < COUNT; i++)
        expect_working(peers[i], ends[i]);
}

/* Sends, after pauses that straddle the moment when a waiter stops spinning and goes to sleep. */
static void ping_pong_with_pauses(bool through_cno)
{
    Peer peer;
    End *end = fork_connected(&peer);
    uint64_t random = settings.seed + peer.in_child;
    DAT_CNO_HANDLE cno;
    DAT_EVD_HANDLE notifier;
    OK(dat_cno_create(end->node->ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    OK(dat_evd_modify_cno(end->receives, through_cno ? cno : DAT_HANDLE_NULL));
    OK(post(end, RECEIVE, 0, 8, !peer.in_child));
    peer_meet(&peer);
    for (int turn = 0, turns = 2 * rounds(600, 50000); turn < turns; turn++) {
        trying("turn %d", turn);
        if (turn % 2 == peer.in_child) {
            if (through_cno)
                OK(dat_cno_wait(cno, settings.patience, &notifier));
            DAT_EVENT event = through_cno ? poll_event(end->receives) : next_event(end->receives);
            EQUAL(event.event_data.dto_completion_event_data.transfered_length, 8);
            HOLDS(end->bytes, 8, turn);
            OK(post(end, RECEIVE, 0, 8, turn));
        } else {
            for (int64_t until = now() + random_below(&random, 1 << turn / 2 % 12); now() < until;) {}
            pattern_fill(end->bytes + 8, 8, turn);
            OK(post(end, SEND, 8, 8, turn));
            expect_done(end->requests, turn, 8);
        }
    }
    peer_meet(&peer);
    peer_finish(&peer);
}

CASE(evd_wait_loses_no_wake_up)
{
    ping_pong_with_pauses(false);
}

CASE(cno_wait_loses_no_wake_up)
{
    ping_pong_with_pauses(true);
}

enum { POSTERS = 3 };
static DAT_EVD_HANDLE shared_evd;

static void *post_many(void *poster)
{
    for (int i = 0; i < rounds(4000, 400000); i++) {
        DAT_RETURN result;
        while (DAT_GET_TYPE(result = post_software(shared_evd, i * POSTERS + (uintptr_t)poster)) ==
               DAT_QUEUE_FULL)
            nap(50);
        OK(result);
    }
    return NULL;
}

CASE(evd_takes_software_events_from_many_threads)
{
    pthread_t threads[POSTERS];
    uintptr_t seen[POSTERS] = {0};
    shared_evd = evd_new(node_open(), 64, DAT_EVD_SOFTWARE_FLAG);
    for (uintptr_t i = 0; i < POSTERS; i++)
        threads[i] = thread_start(post_many, (void *)i);
    for (int i = 0; i < POSTERS * rounds(4000, 400000); i++) {
        uintptr_t value = (uintptr_t)next_event(shared_evd).event_data.software_event_data.pointer;
        EQUAL(value / POSTERS, seen[value % POSTERS]++);
    }
    for (int i = 0; i < POSTERS; i++)
        thread_join(threads[i]);
    expect_empty(shared_evd);
}
