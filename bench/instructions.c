/* For callgrind: after a warm-up, the client makes one post_recv, one post_send and two successful
 * dequeues in each of ROUNDS exchanges, and no other call of those three functions.
 *
 *   instructions ADAPTER ROUNDS [SERVER_ADDRESS]
 */
#include "timing.h"
#include <valgrind/callgrind.h>

enum { QUALIFIER = 7200, WARM_UP = 8, SETTLE_US = 50000 };

static struct { volatile uint64_t in, out; } words;

int main(int argc, char **argv)
{
    require(argc == 3 || argc == 4, "usage: instructions ADAPTER ROUNDS [SERVER_ADDRESS]");
    const char *host = argv[3];
    uint64_t last = WARM_UP + atoi(argv[2]);
    struct node node = open_node(argv[1], QUEUE_LENGTH);
    struct region region = register_memory(&node, &words, sizeof words);
    DAT_LMR_TRIPLET in = part_of(&region, (void *)&words.in, 8), out = part_of(&region, (void *)&words.out, 8);
    DAT_EP_HANDLE ep = create_endpoint(&node);
    if (!host) post_receive(ep, in, 0);
    meet_peer(&node, ep, host, QUALIFIER, NULL, NULL, 0);

    for (words.out = 1; !host && words.out <= last; words.out++) {
        await_transfer(node.receives);
        post_receive(ep, in, 0);
        post_send(ep, out, 0);
        await_transfer(node.sends);
    }
    for (words.out = 1; host && words.out <= last; words.out++) {
        DAT_EVENT sent, received;
        DAT_DTO_COOKIE cookie = {.as_64 = 0};
        if (words.out == WARM_UP + 1) CALLGRIND_ZERO_STATS;

        DAT_RETURN result = dat_ep_post_recv(ep, 1, &in, cookie, DAT_COMPLETION_DEFAULT_FLAG);
        result |= dat_ep_post_send(ep, 1, &out, cookie, DAT_COMPLETION_DEFAULT_FLAG);
        check(result, "posting");

        /* Both completions must be waiting, so that no empty poll is counted. */
        while (words.in != words.out) usleep(100);
        usleep(SETTLE_US);

        result = dat_evd_dequeue(node.sends, &sent);
        result |= dat_evd_dequeue(node.receives, &received);
        check(result, "dequeuing");
    }
    part_and_close(&node, ep, host != NULL);
    return 0;
}
