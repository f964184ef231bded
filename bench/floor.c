/* What the kernel alone allows: the median one-way time of an 8-byte ping-pong, in microseconds.
 *
 *   floor writev EXCHANGES    process_vm_writev to a target that spins on memory
 *   floor tcp EXCHANGES       a TCP socket on loopback, read without blocking
 */
#include "timing.h"
#include <errno.h>
#include <netinet/tcp.h>
#include <sys/uio.h>

static volatile uint64_t inbox __attribute__((aligned(4096)));
static pid_t peer;
static int stream = -1;

static void connect_streams(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    require(!bind(listener, name, length) && !listen(listener, 1) && !getsockname(listener, name, &length) &&
                !connect(ends[0], name, length) && (ends[1] = accept(listener, NULL, NULL)) >= 0,
            "cannot connect on loopback");
    for (int end = 0; end < 2; end++) setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static void put(uint64_t value)
{
    struct iovec from = {&value, 8}, to = {(void *)&inbox, 8};
    ssize_t sent = stream >= 0 ? send(stream, &value, 8, 0) : process_vm_writev(peer, &from, 1, &to, 1, 0);
    require(sent == 8, "cannot send");
}

static void await_value(uint64_t value)
{
    while (inbox != value)
        if (stream >= 0) {
            ssize_t received = recv(stream, (void *)&inbox, 8, MSG_DONTWAIT);
            require(received == 8 || (received < 0 && errno == EAGAIN), "cannot receive");
        }
}

int main(int argc, char **argv)
{
    int exchanges = argc == 3 ? atoi(argv[2]) : 0, ends[2] = {-1, -1};
    require(exchanges >= 10, "usage: floor writev|tcp EXCHANGES");
    if (strcmp(argv[1], "tcp") == 0) connect_streams(ends);
    /* Yama lets a child write to its parent only by invitation. */
    prctl(PR_SET_PTRACER, getpid());
    pid_t child = fork_pinned();
    peer = child ? child : getppid();
    stream = ends[child == 0];

    double *readings = new_readings(exchanges);
    for (int exchange = 1; exchange <= exchanges; exchange++) {
        if (!child) await_value(exchange);
        put(exchange);
        if (!child) continue;
        readings[exchange - 1] = seconds();
        await_value(exchange);
    }
    if (!child) return 0;
    await_child(child);
    printf("%.4f\n", median_gap_us(readings, exchanges) / 2);
    return 0;
}
