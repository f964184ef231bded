/* A table shared by N processes. Each owns a row and pushes it to the others by RDMA write; a round
 * ends in a barrier, when every member's row is in. One member joins late, one leaves and one dies.
 *
 *   state_table shm 127.0.0.1 5
 */
#include "example.h"
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FIRST_QUALIFIER = 7100, MOST_MEMBERS = 32, LEAVER = 1, VICTIM = 2 };
enum { JOIN_ROUND = 5, LEAVE_ROUND = 10, DEATH_ROUND = 15, LAST_ROUND = 20 };

/* The last byte of a write lands last, so whoever sees `round` sees the whole row. */
struct row {
    uint32_t state;
    uint8_t padding[3], round;
};

/* A member can be one round ahead of another, so odd and even rounds have a table each. */
static struct row tables[2][MOST_MEMBERS];

struct introduction {
    DAT_RMR_TRIPLET tables;
    int32_t rank;
};

static struct {
    DAT_EP_HANDLE ep; /* null while it is not a member */
    DAT_RMR_TRIPLET tables;
} peers[MOST_MEMBERS];

static struct node node;
static struct region region;
static int members, rank;

static uint32_t state_of(int member, int round) { return member * 1000 + round; }

/* Connects to the member `lower`, or with no host accepts a higher one. */
static void add_peer(const char *host, int lower)
{
    struct introduction mine = {region.remote, rank}, theirs;
    DAT_EP_HANDLE ep = create_endpoint(&node);
    if (host) connect_peer(&node, ep, host, FIRST_QUALIFIER + lower, &mine, &theirs, sizeof mine);
    else accept_peer(&node, ep, &mine, &theirs, sizeof mine);
    require(theirs.rank >= 0 && theirs.rank < members, "a stranger connected");
    peers[theirs.rank].ep = ep;
    peers[theirs.rank].tables = theirs.tables;
}

/* Leaving and dying look alike: the connection ends. Waits a moment for that. */
static void notice_departure(void)
{
    DAT_EVENT event;
    DAT_COUNT more;
    DAT_RETURN result = dat_evd_wait(node.connections, 200, 1, &event, &more);
    if (DAT_GET_TYPE(result) == DAT_TIMEOUT_EXPIRED) return;
    check(result, "dat_evd_wait");
    for (int peer = 0; peer < members; peer++)
        if (peers[peer].ep == event.event_data.connect_event_data.ep_handle) peers[peer].ep = NULL;
}

static void push_row(int round)
{
    struct row *row = &tables[round % 2][rank];
    *row = (struct row){.state = state_of(rank, round), .round = round};
    DAT_LMR_TRIPLET from = part_of(&region, row, sizeof *row);
    int posted = 0;
    for (int peer = 0; peer < members; peer++) {
        if (!peers[peer].ep) continue;
        DAT_RMR_TRIPLET to = peers[peer].tables;
        to.virtual_address += (char *)row - (char *)tables;
        to.segment_length = sizeof *row;
        CHECK(dat_ep_post_rdma_write(peers[peer].ep, 1, &from, (DAT_DTO_COOKIE){.as_64 = 0}, &to,
                                     DAT_COMPLETION_DEFAULT_FLAG));
        posted++;
    }
    /* A write to a member that has gone completes too, with an error that needs no action. */
    while (posted--) await(node.sends, DAT_DTO_COMPLETION_EVENT);
}

/* Waits for each member's row or its departure, and returns the number of rows. */
static int barrier(int round)
{
    int rows = 0;
    double deadline = seconds() + TIMEOUT_US / 1e6;
    for (int member = 0; member < members; member++) {
        struct row *row = &tables[round % 2][member];
        while (peers[member].ep && __atomic_load_n(&row->round, __ATOMIC_ACQUIRE) != round) {
            require(seconds() < deadline, "a member neither wrote nor left");
            notice_departure();
        }
        if (__atomic_load_n(&row->round, __ATOMIC_ACQUIRE) != round) continue;
        require(row->state == state_of(member, round), "a row is wrong");
        rows++;
    }
    return rows;
}

/* A byte written to `cue` has the parent start the next member. */
static void take_part(char *adapter, const char *host, int cue)
{
    int newcomer = members - 1;
    node = open_node(adapter, QUEUE_LENGTH);
    region = register_memory(&node, tables, sizeof tables);
    listen_on(&node, FIRST_QUALIFIER + rank);
    for (int lower = 0; lower < rank; lower++) add_peer(host, lower);
    if (rank + 1 < newcomer) require(write(cue, "", 1) == 1, "the parent has gone");
    for (int higher = rank + 1; higher < newcomer; higher++) add_peer(NULL, 0);

    int previous_rows = 0;
    for (int round = rank == newcomer ? JOIN_ROUND : 1; round <= LAST_ROUND; round++) {
        if (round == JOIN_ROUND && rank == 0) require(write(cue, "", 1) == 1, "the parent has gone");
        if (round == JOIN_ROUND && rank != newcomer) add_peer(NULL, 0);
        if (round == LEAVE_ROUND && rank == LEAVER) break;
        if (round == DEATH_ROUND && rank == VICTIM) raise(SIGKILL);
        push_row(round);
        int rows = barrier(round);
        require(rows == members - (round < JOIN_ROUND) - (round >= LEAVE_ROUND) - (round >= DEATH_ROUND),
                "the table has the wrong members");
        if (rank == 0 && rows != previous_rows) printf("round %2d: %d members\n", round, rows);
        previous_rows = rows;
    }
    CHECK(dat_ia_close(node.ia, DAT_CLOSE_ABRUPT_FLAG));
}

int main(int argc, char **argv)
{
    members = argc == 4 ? atoi(argv[3]) : 0;
    require(members >= 4 && members <= MOST_MEMBERS, "usage: state_table ADAPTER OWN_ADDRESS MEMBERS (4 to 32)");
    int cues[2];
    char cue;
    pid_t children[MOST_MEMBERS];
    require(pipe(cues) == 0, "no pipe");
    alarm(2 * TIMEOUT_US / 1000000);
    for (rank = 0; rank < members; rank++) {
        require(rank == 0 || read(cues[0], &cue, 1) == 1, "no cue");
        children[rank] = fork();
        require(children[rank] >= 0, "cannot fork");
        if (children[rank] > 0) continue;
        take_part(argv[1], argv[2], cues[1]);
        return 0;
    }
    for (rank = 0; rank < members; rank++) {
        int status = -1;
        waitpid(children[rank], &status, 0);
        require(rank == VICTIM ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL : status == 0, "a member failed");
    }
    puts("every row of every round: ok");
    return 0;
}
