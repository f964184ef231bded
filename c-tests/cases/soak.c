/* Threads, random sizes, checked data and kills, all on one adapter, for as long as asked. */
#include "suite.h"
#include "traffic.h"

enum { WORKERS = 3 };

typedef struct {
    Peer peer;
    Node *node;
    uint64_t seed, connections, bytes;
} Worker;

static int64_t deadline;
/* The fixtures keep one list of ends and one listener for each adapter. */
static pthread_mutex_t fixtures = PTHREAD_MUTEX_INITIALIZER;

/* One connection after another, each with its own largest size. The parent decides when to stop. */
static void *work(void *argument)
{
    Worker *worker = argument;
    Peer *peer = &worker->peer;
    for (bool more = true; more; worker->connections++) {
        size_t largest = (size_t)256 << random_below(&worker->seed, settings.slow ? 9 : 14);
        int count = 1 + random_below(&worker->seed, rounds(200, 200));
        peer_meet(peer);
        pthread_mutex_lock(&fixtures);
        End *end = end_new(worker->node, .size = traffic_size(largest));
        peer_connect(peer, end);
        pthread_mutex_unlock(&fixtures);
        worker->bytes += traffic_with_seed(peer, end, count, random_next(&worker->seed));
        pthread_mutex_lock(&fixtures);
        end_free(end);
        pthread_mutex_unlock(&fixtures);
        if (peer->in_child) {
            peer_get(peer, &more, sizeof more);
        } else {
            more = now() < deadline;
            peer_put(peer, &more, sizeof more);
        }
    }
    return NULL;
}

CASE(soak)
{
    static Worker workers[WORKERS];
    pthread_t threads[WORKERS];
    uint64_t kills = 0, bytes = 0, connections = 0;
    deadline = now() + (int64_t)(settings.soak_seconds ?: 2) * SECOND;
    for (int i = 0; i < WORKERS; i++) {
        workers[i].seed = settings.seed * WORKERS + i;
        if (peer_fork(&workers[i].peer)) {
            workers[i].node = node_open();
            work(&workers[i]);
            leave();
        }
    }
    Node *node = node_open();
    for (int i = 0; i < WORKERS; i++) {
        workers[i].node = node;
        threads[i] = thread_start(work, &workers[i]);
    }
    /* Victims connect to an adapter of their own, whose listener no worker reads. */
    Node *survivor = node_open();
    for (; now() < deadline; nap(20 * MILLISECOND)) {
        bytes += survive_a_kill(survivor, settings.seed * 1000000 + kills++);
        /* Each kill logs a line. The last few are enough to explain a failure. */
        if (kills % 100 == 0)
            CHECK(!logged("panicked", "") && !ftruncate(STDERR_FILENO, 0));
    }
    for (int i = 0; i < WORKERS; i++) {
        thread_join(threads[i]);
        peer_finish(&workers[i].peer);
        bytes += workers[i].bytes;
        connections += workers[i].connections;
    }
    CHECK(!logged("panicked", "") && !ftruncate(STDERR_FILENO, 0));
    dprintf(STDERR_FILENO, "seed %llu: %llu connections, %llu kills, %llu MiB checked here; %ld KiB resident, %d descriptors\n",
            (unsigned long long)settings.seed, (unsigned long long)connections, (unsigned long long)kills,
            (unsigned long long)(bytes / MIB), resident_kib(), count_descriptors());
    AT_MOST(count_descriptors(), 100);
}
