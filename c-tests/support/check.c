#include "suite.h"

static __thread const char *case_file;
static __thread int case_line;
static __thread char attempt[200];

void mark_line(const char *file, int line)
{
    case_file = file;
    case_line = line;
}

void trying(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(attempt, sizeof attempt, format, arguments);
    va_end(arguments);
}

void fail_at(const char *file, int line, const char *format, ...)
{
    char message[1000];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "%s:%d: [pid %d] %s\n", file, line, getpid(), message);
    if (case_file && (case_line != line || strcmp(case_file, file)))
        dprintf(STDERR_FILENO, "  at or after %s:%d\n", case_file, case_line);
    if (*attempt)
        dprintf(STDERR_FILENO, "  while trying %s\n", attempt);
    _exit(EXIT_FAILURE);
}

/* One message holds a few names at most. */
static char *name_space(void)
{
    static __thread char names[4][128];
    static __thread unsigned next;
    return names[next++ % 4];
}

const char *number_name(long long value)
{
    char *name = name_space();
    sprintf(name, "%lld (%#llx)", value, value);
    return name;
}

const char *return_name(long long value)
{
    const char *type, *subtype;
    if (dat_strerror((DAT_RETURN)value, &type, &subtype) != DAT_SUCCESS)
        return number_name(value);
    char *name = name_space();
    snprintf(name, 128, "%s%s%s (%#llx)", type, *subtype ? "|" : "", subtype, value);
    return name;
}

#define NAMED(constant) \
    case constant: return #constant

const char *event_name(long long value)
{
    switch (value) {
        NAMED(DAT_DTO_COMPLETION_EVENT);
        NAMED(DAT_RMR_BIND_COMPLETION_EVENT);
        NAMED(DAT_CONNECTION_REQUEST_EVENT);
        NAMED(DAT_CONNECTION_EVENT_ESTABLISHED);
        NAMED(DAT_CONNECTION_EVENT_PEER_REJECTED);
        NAMED(DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
        NAMED(DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR);
        NAMED(DAT_CONNECTION_EVENT_DISCONNECTED);
        NAMED(DAT_CONNECTION_EVENT_BROKEN);
        NAMED(DAT_CONNECTION_EVENT_TIMED_OUT);
        NAMED(DAT_CONNECTION_EVENT_UNREACHABLE);
        NAMED(DAT_ASYNC_ERROR_EVD_OVERFLOW);
        NAMED(DAT_ASYNC_ERROR_IA_CATASTROPHIC);
        NAMED(DAT_ASYNC_ERROR_EP_BROKEN);
        NAMED(DAT_ASYNC_ERROR_TIMED_OUT);
        NAMED(DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR);
        NAMED(DAT_SOFTWARE_EVENT);
#if DAT_ABI == 2
        NAMED(DAT_IB_DTO_EVENT);
#endif
    }
    return number_name(value);
}

const char *status_name(long long value)
{
    switch (value) {
        NAMED(DAT_DTO_SUCCESS);
        NAMED(DAT_DTO_ERR_FLUSHED);
        NAMED(DAT_DTO_ERR_LOCAL_LENGTH);
        NAMED(DAT_DTO_ERR_LOCAL_EP);
        NAMED(DAT_DTO_ERR_LOCAL_PROTECTION);
        NAMED(DAT_DTO_ERR_BAD_RESPONSE);
        NAMED(DAT_DTO_ERR_REMOTE_ACCESS);
        NAMED(DAT_DTO_ERR_REMOTE_RESPONDER);
        NAMED(DAT_DTO_ERR_TRANSPORT);
        NAMED(DAT_DTO_ERR_RECEIVER_NOT_READY);
        NAMED(DAT_DTO_ERR_PARTIAL_PACKET);
        NAMED(DAT_RMR_OPERATION_FAILED);
    }
    return number_name(value);
}

const char *state_name(long long value)
{
    switch (value) {
        NAMED(DAT_EP_STATE_UNCONNECTED);
        NAMED(DAT_EP_STATE_RESERVED);
        NAMED(DAT_EP_STATE_PASSIVE_CONNECTION_PENDING);
        NAMED(DAT_EP_STATE_ACTIVE_CONNECTION_PENDING);
        NAMED(DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING);
        NAMED(DAT_EP_STATE_CONNECTED);
        NAMED(DAT_EP_STATE_DISCONNECT_PENDING);
        NAMED(DAT_EP_STATE_DISCONNECTED);
        NAMED(DAT_EP_STATE_COMPLETION_PENDING);
    }
    return number_name(value);
}

void check_equal(const char *file, int line, const char *text, long long got, long long expected,
                 Namer *name)
{
    if (got != expected)
        fail_at(file, line, "%s: expected %s, got %s", text, name(expected), name(got));
}

void check_failure(const char *file, int line, const char *text, DAT_RETURN got, DAT_RETURN type)
{
    if ((got & ~DAT_SUBTYPE_MASK) != (DAT_CLASS_ERROR | type))
        check_equal(file, line, text, got, DAT_CLASS_ERROR | type, return_name);
}

void check_range(const char *file, int line, const char *text, long long got, long long low,
                 long long high)
{
    if (got < low)
        fail_at(file, line, "%s: expected at least %lld, got %lld", text, low, got);
    if (got > high)
        fail_at(file, line, "%s: expected at most %lld, got %lld", text, high, got);
}
