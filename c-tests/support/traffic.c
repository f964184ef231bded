#include "traffic.h"

enum { STEPS = 6, SLACK = 16 };
/* Each area has one slot per step. Rounds alternate between two areas for what arrives. */
enum { ARRIVING_EVEN, ARRIVING_ODD, OURS, READABLE, AREAS };

typedef struct {
    Operation operation;
    size_t size, skew;
    uint64_t pattern;
} Step;

size_t traffic_size(size_t largest)
{
    return AREAS * STEPS * (largest + SLACK);
}

static size_t slot_size(const Traffic *traffic)
{
    return traffic->end->near.size / AREAS / STEPS;
}

static size_t slot(const Traffic *traffic, int area, int index)
{
    return (area * STEPS + index) * slot_size(traffic);
}

static Step plan(const Traffic *traffic, int side, uint64_t round, int index)
{
    uint64_t state = traffic->seed;
    state = random_next(&state) + (round * STEPS + index) * 2 + side;
    state = random_next(&state);
    size_t largest = slot_size(traffic) - SLACK;
    Step step = {.operation = index == STEPS - 1 ? SEND : random_below(&state, 3)};
    /* Every order of magnitude is as likely as any other. */
    size_t bound = (size_t)2 << random_below(&state, 64 - __builtin_clzll(largest));
    step.size = 1 + random_below(&state, MIN(bound, largest));
    step.skew = random_below(&state, SLACK);
    step.pattern = step.operation == READ ? traffic->seed + !side : random_next(&state);
    return step;
}

static void post_receives(Traffic *traffic, uint64_t round)
{
    for (int i = 0; i < STEPS; i++) {
        Step step = plan(traffic, !traffic->side, round, i);
        if (step.operation == SEND)
            OK(post(traffic->end, RECEIVE, slot(traffic, round % 2, i) + step.skew,
                    slot_size(traffic) - SLACK, traffic->receives_posted++));
    }
}

Traffic traffic_start(End *end, uint64_t seed, int side)
{
    Traffic traffic = {.end = end, .seed = seed, .side = side};
    pattern_fill(end->bytes + slot(&traffic, READABLE, 0), slot_size(&traffic), seed + side);
    post_receives(&traffic, 0);
    return traffic;
}

/* Takes the next completion of one stream. A null step is one whose size no longer matters. */
static bool reap(Traffic *traffic, bool receive, const Step *step)
{
    DAT_EVD_HANDLE evd = receive ? traffic->end->receives : traffic->end->requests;
    uint64_t *count = receive ? &traffic->receives_done : &traffic->requests_done;
    bool *failed = receive ? &traffic->receives_failed : &traffic->requests_failed;
    bool polling = (traffic->round / 8 >> traffic->side) % 2 && !settings.slow;
    DAT_EVENT event = polling ? poll_event(evd) : next_event(evd);
    Completion done = event.event_data.dto_completion_event_data;
    EQUAL_BY(event_name, event.event_number, DAT_DTO_COMPLETION_EVENT);
    EQUAL(done.user_cookie.as_64, (*count)++);
    if (done.status != DAT_DTO_SUCCESS)
        *failed = true;
    else if (*failed)
        FAIL("an operation succeeded after an earlier one had not");
    else if (step)
        EQUAL(done.transfered_length, step->size);
    return !*failed;
}

static void verify(Traffic *traffic, int area, int index, const Step *step)
{
    HOLDS(traffic->end->bytes + slot(traffic, area, index) + step->skew, step->size, step->pattern);
    traffic->bytes_checked += step->size;
}

static void post_step(Traffic *traffic, int index, const Step *step)
{
    End *end = traffic->end;
    size_t here = slot(traffic, OURS, index) + step->skew;
    size_t there = slot(traffic, traffic->round % 2, index) + step->skew;
    if (step->operation == READ) {
        there = slot(traffic, READABLE, 0);
        memset(end->bytes + here, 0, step->size);
    } else {
        pattern_fill(end->bytes + here, step->size, step->pattern);
    }
    DAT_LMR_TRIPLET local = local_part(&end->near, here, step->size);
    DAT_RMR_TRIPLET remote = remote_part(&end->far, there, step->size);
    OK(post_segments(end, step->operation, 1, &local, &remote, traffic->requests_posted++, 0));
}

bool traffic_round(Traffic *traffic)
{
    Step ours[STEPS], theirs[STEPS];
    trying("round %llu of traffic with seed %llu", (unsigned long long)traffic->round,
           (unsigned long long)traffic->seed);
    post_receives(traffic, traffic->round + 1);
    for (int i = 0; i < STEPS; i++) {
        ours[i] = plan(traffic, traffic->side, traffic->round, i);
        theirs[i] = plan(traffic, !traffic->side, traffic->round, i);
        post_step(traffic, i, &ours[i]);
    }
    /* A send's arrival vouches for itself and for every write before it. */
    for (int i = 0, verified = 0; i < STEPS; i++) {
        if (theirs[i].operation != SEND)
            continue;
        if (!reap(traffic, true, &theirs[i]))
            return false;
        for (; verified <= i; verified++)
            if (theirs[verified].operation != READ)
                verify(traffic, traffic->round % 2, verified, &theirs[verified]);
    }
    for (int i = 0; i < STEPS; i++) {
        if (!reap(traffic, false, &ours[i]))
            return false;
        if (ours[i].operation == READ)
            verify(traffic, OURS, i, &ours[i]);
    }
    traffic->round++;
    return true;
}

void traffic_drain(Traffic *traffic)
{
    while (traffic->receives_done < traffic->receives_posted)
        reap(traffic, true, NULL);
    while (traffic->requests_done < traffic->requests_posted)
        reap(traffic, false, NULL);
    expect_empty(traffic->end->receives);
    expect_empty(traffic->end->requests);
}

void traffic_with_peer(Peer *peer, End *end, int count)
{
    Traffic traffic = traffic_start(end, settings.seed, peer->in_child);
    peer_meet(peer);
    while (count--)
        CHECK(traffic_round(&traffic));
    peer_meet(peer);
    OK(dat_ep_disconnect(end->ep, DAT_CLOSE_GRACEFUL_FLAG));
    expect_connection(end, DISCONNECTED);
    traffic_drain(&traffic);
}
