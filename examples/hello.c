/* The smallest client and server: connect, send one message, receive one.
 *
 *   hello shm &  hello shm 127.0.0.1
 */
#include <arpa/inet.h>
#include <dat2/udat.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { QUALIFIER = 7001, TIMEOUT_US = 60000000 };

#define CHECK(call) check(call, #call)

static void check(DAT_RETURN result, const char *call)
{
    const char *type = "?", *subtype = "";
    if (result == DAT_SUCCESS) return;
    dat_strerror(result, &type, &subtype);
    fprintf(stderr, "%s: %s %s\n", call, type, subtype);
    exit(1);
}

static DAT_EVENT await(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER expected)
{
    DAT_EVENT event;
    DAT_COUNT more;
    CHECK(dat_evd_wait(evd, TIMEOUT_US, 1, &event, &more));
    if (event.event_number == expected) return event;
    fprintf(stderr, "expected event %#x, got %#x\n", expected, event.event_number);
    exit(1);
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    int is_server = argc == 2;
    if (!is_server && (argc != 3 || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1)) {
        fprintf(stderr, "usage: hello ADAPTER [SERVER_ADDRESS]\n");
        return 2;
    }

    /* An adapter, a protection zone, event queues, and an endpoint that reports to them. */
    DAT_IA_HANDLE ia;
    DAT_PZ_HANDLE pz;
    DAT_EVD_HANDLE async_evd = DAT_HANDLE_NULL, connection_evd, transfer_evd;
    DAT_EP_HANDLE ep;
    CHECK(dat_ia_open(argv[1], 8, &async_evd, &ia));
    CHECK(dat_pz_create(ia, &pz));
    CHECK(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG, &connection_evd));
    CHECK(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_DTO_FLAG, &transfer_evd));
    CHECK(dat_ep_create(ia, pz, transfer_evd, transfer_evd, connection_evd, NULL, &ep));

    /* Data moves only between registered buffers. */
    struct { char in[32], out[32]; } text = {"", ""};
    DAT_LMR_HANDLE lmr;
    DAT_LMR_CONTEXT key;
    CHECK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = &text}, sizeof text, pz,
                         DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_LOCAL_WRITE_FLAG, DAT_VA_TYPE_VA, &lmr, &key,
                         NULL, NULL, NULL));
    DAT_LMR_TRIPLET in = {(uintptr_t)text.in, sizeof text.in, key}, out = {(uintptr_t)text.out, sizeof text.out, key};
    DAT_DTO_COOKIE cookie = {.as_64 = 0};
    CHECK(dat_ep_post_recv(ep, 1, &in, cookie, DAT_COMPLETION_DEFAULT_FLAG));

    if (is_server) {
        DAT_PSP_HANDLE psp;
        CHECK(dat_psp_create(ia, QUALIFIER, connection_evd, DAT_PSP_CONSUMER_FLAG, &psp));
        puts("listening");
        fflush(stdout);
        DAT_EVENT request = await(connection_evd, DAT_CONNECTION_REQUEST_EVENT);
        CHECK(dat_cr_accept(request.event_data.cr_arrival_event_data.cr_handle, ep, 0, NULL));
    } else {
        CHECK(dat_ep_connect(ep, (DAT_IA_ADDRESS_PTR)&address, QUALIFIER, TIMEOUT_US, 0, NULL, DAT_QOS_BEST_EFFORT,
                             DAT_CONNECT_DEFAULT_FLAG));
    }
    await(connection_evd, DAT_CONNECTION_EVENT_ESTABLISHED);

    const char *greetings[] = {"hello from the client", "hello from the server"};
    strcpy(text.out, greetings[is_server]);
    CHECK(dat_ep_post_send(ep, 1, &out, cookie, DAT_COMPLETION_DEFAULT_FLAG));
    /* One completion for the send and one for the receive, in either order. */
    await(transfer_evd, DAT_DTO_COMPLETION_EVENT);
    await(transfer_evd, DAT_DTO_COMPLETION_EVENT);

    CHECK(dat_ep_disconnect(ep, DAT_CLOSE_GRACEFUL_FLAG));
    await(connection_evd, DAT_CONNECTION_EVENT_DISCONNECTED);
    /* An abrupt close frees everything that the adapter still holds. */
    CHECK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));

    int ok = strncmp(text.in, greetings[!is_server], sizeof text.in) == 0;
    printf("received \"%.32s\": %s\n", text.in, ok ? "ok" : "wrong");
    return !ok;
}
