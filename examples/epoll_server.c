/* An echo server that sleeps in epoll, on the descriptor of a CNO, beside a timer of its own.
 * The client opens several connections and checks each echo.
 *
 *   epoll_server shm &  epoll_server shm 127.0.0.1
 */
#include "example.h"
#include <sys/epoll.h>
#include <sys/timerfd.h>

enum { QUALIFIER = 7004, CLIENTS = 4, MESSAGES = 50, LENGTH = 32 };

static char buffers[CLIENTS][2][LENGTH];
static struct node node;
static struct region region;
static DAT_EP_HANDLE endpoints[CLIENTS];
static int accepted, departed, echoed;

static DAT_LMR_TRIPLET buffer(int client, int which) { return part_of(&region, buffers[client][which], LENGTH); }

/* Each connection's one buffer goes round: received into, echoed from, posted again. */
static void handle_events(void)
{
    DAT_EVENT event;
    const DAT_DTO_COMPLETION_EVENT_DATA *done = &event.event_data.dto_completion_event_data;
    while (take(node.requests, &event)) {
        require(accepted < CLIENTS, "too many clients");
        endpoints[accepted] = create_endpoint(&node);
        post_receive(endpoints[accepted], buffer(accepted, 0), accepted);
        CHECK(dat_cr_accept(event.event_data.cr_arrival_event_data.cr_handle, endpoints[accepted++], 0, NULL));
    }
    while (take(node.receives, &event)) {
        if (done->status != DAT_DTO_SUCCESS) continue; /* flushed, as its client left */
        post_send(done->ep_handle, buffer(done->user_cookie.as_64, 0), done->user_cookie.as_64);
        echoed++;
    }
    while (take(node.sends, &event))
        if (done->status == DAT_DTO_SUCCESS)
            post_receive(done->ep_handle, buffer(done->user_cookie.as_64, 0), done->user_cookie.as_64);
    while (take(node.connections, &event)) departed += event.event_number != DAT_CONNECTION_EVENT_ESTABLISHED;
}

static void watch(int epoll, int fd)
{
    struct epoll_event interest = {.events = EPOLLIN, .data.fd = fd};
    require(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &interest) == 0, "epoll_ctl failed");
}

static void serve(void)
{
    DAT_FD cno_fd;
    DAT_CNO_HANDLE cno;
    CHECK(dat_cno_fd_create(node.ia, &cno_fd, &cno));
    DAT_EVD_HANDLE queues[] = {node.requests, node.connections, node.sends, node.receives};
    for (int queue = 0; queue < 4; queue++) CHECK(dat_evd_modify_cno(queues[queue], cno));

    int epoll = epoll_create1(EPOLL_CLOEXEC), timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_sec = TIMEOUT_US / 1000000}, NULL);
    watch(epoll, cno_fd);
    watch(epoll, timer);
    listen_on(&node, QUALIFIER);
    announce();

    while (departed < CLIENTS) {
        struct epoll_event ready;
        if (epoll_wait(epoll, &ready, 1, -1) != 1) continue;
        require(ready.data.fd != timer, "the clients took too long");
        /* Take the trigger first and empty the queues second, so that a later event wakes us again. */
        DAT_EVD_HANDLE latest;
        CHECK(dat_cno_trigger(cno, &latest));
        handle_events();
    }
    require(echoed == CLIENTS * MESSAGES, "messages are missing");
}

static void run_clients(const char *host)
{
    for (int client = 0; client < CLIENTS; client++) {
        endpoints[client] = create_endpoint(&node);
        connect_peer(&node, endpoints[client], host, QUALIFIER, NULL, NULL, 0);
    }
    for (int message = 0; message < MESSAGES; message++) {
        for (int client = 0; client < CLIENTS; client++) {
            snprintf(buffers[client][0], LENGTH, "message %d of client %d", message, client);
            post_receive(endpoints[client], buffer(client, 1), client);
            post_send(endpoints[client], buffer(client, 0), client);
        }
        for (int client = 0; client < CLIENTS; client++) {
            await_transfer(node.sends);
            await_transfer(node.receives);
        }
        for (int client = 0; client < CLIENTS; client++, echoed++)
            require(memcmp(buffers[client][0], buffers[client][1], LENGTH) == 0, "an echo is wrong");
    }
    for (int client = 0; client < CLIENTS; client++) {
        CHECK(dat_ep_disconnect(endpoints[client], DAT_CLOSE_GRACEFUL_FLAG));
        await(node.connections, DAT_CONNECTION_EVENT_DISCONNECTED);
    }
}

int main(int argc, char **argv)
{
    require(argc == 2 || argc == 3, "usage: epoll_server ADAPTER [SERVER_ADDRESS]");
    node = open_node(argv[1], QUEUE_LENGTH);
    region = register_memory(&node, buffers, sizeof buffers);
    if (argv[2]) run_clients(argv[2]);
    else serve();
    CHECK(dat_ia_close(node.ia, DAT_CLOSE_ABRUPT_FLAG));
    printf("%d echoes: ok\n", echoed);
    return 0;
}
