/* RDMA write, RDMA read and a ping-pong between two processes, timed, with the data verified.
 *
 *   demo shm &  demo shm 127.0.0.1
 */
#include "example.h"

enum { QUALIFIER = 7002, BLOCK = 1 << 20, TRANSFERS = 32, ROUND_TRIPS = 2000 };
enum { CLIENT_SEED = 1, SERVER_SEED = 2 };

static struct {
    unsigned char outbox[BLOCK], inbox[BLOCK];
    uint64_t sent, received;
} memory;

static struct node node;
static struct region region;
static DAT_EP_HANDLE ep;

static unsigned char pattern(int seed, size_t at) { return at % 251 + seed; }

static void verify_inbox(int seed)
{
    for (size_t at = 0; at < BLOCK; at++) require(memory.inbox[at] == pattern(seed, at), "the data is wrong");
}

static void expect_number(void) { post_receive(ep, part_of(&region, &memory.received, 8), 0); }

static void send_number(uint64_t number)
{
    memory.sent = number;
    post_send(ep, part_of(&region, &memory.sent, 8), 0);
    await_transfer(node.sends);
}

static void receive_number(uint64_t number)
{
    await_transfer(node.receives);
    require(memory.received == number, "a message is wrong");
    expect_number();
}

/* Moves a block between `local` and its place in the server's memory, and returns the GB/s. */
static double transfer(int is_write, void *local, DAT_RMR_TRIPLET remote)
{
    DAT_LMR_TRIPLET block = part_of(&region, local, BLOCK);
    remote.virtual_address += is_write ? BLOCK : 0;
    remote.segment_length = BLOCK;
    double start = seconds();
    for (int count = 0; count < TRANSFERS; count++) {
        CHECK((is_write ? dat_ep_post_rdma_write : dat_ep_post_rdma_read)(
            ep, 1, &block, (DAT_DTO_COOKIE){.as_64 = 0}, &remote, DAT_COMPLETION_DEFAULT_FLAG));
        await_transfer(node.sends);
    }
    return (double)BLOCK * TRANSFERS / (seconds() - start) / 1e9;
}

static void run_client(DAT_RMR_TRIPLET server_memory)
{
    double write_speed = transfer(1, memory.outbox, server_memory);
    /* A send arrives after the writes posted before it; the server answers once it has checked them. */
    send_number(0);
    receive_number(0);
    printf("RDMA write  1 MiB  %8.2f GB/s        ok\n", write_speed);

    double read_speed = transfer(0, memory.inbox, server_memory);
    verify_inbox(SERVER_SEED);
    printf("RDMA read   1 MiB  %8.2f GB/s        ok\n", read_speed);

    double start = seconds();
    for (uint64_t number = 1; number <= ROUND_TRIPS; number++) {
        send_number(number);
        receive_number(number);
    }
    printf("ping-pong     8 B  %8.2f us one way  ok\n", (seconds() - start) * 1e6 / ROUND_TRIPS / 2);
}

static void run_server(void)
{
    for (uint64_t number = 0; number <= ROUND_TRIPS; number++) {
        receive_number(number);
        if (number == 0) verify_inbox(CLIENT_SEED);
        send_number(number);
    }
    puts("the client's data: ok");
}

int main(int argc, char **argv)
{
    require(argc == 2 || argc == 3, "usage: demo ADAPTER [SERVER_ADDRESS]");
    const char *host = argv[2];
    for (size_t at = 0; at < BLOCK; at++) memory.outbox[at] = pattern(host ? CLIENT_SEED : SERVER_SEED, at);

    node = open_node(argv[1], QUEUE_LENGTH);
    region = register_memory(&node, &memory, sizeof memory);
    ep = create_endpoint(&node);
    expect_number();
    DAT_RMR_TRIPLET peer_memory;
    meet_peer(&node, ep, host, QUALIFIER, &region.remote, &peer_memory, sizeof peer_memory);

    if (host) run_client(peer_memory);
    else run_server();
    part_and_close(&node, ep, !host);
    return 0;
}
