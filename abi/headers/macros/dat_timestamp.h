/* The named attribute of a provider that has this extension. */
#define DAT_ATTR_TIMESTAMPS "DAT_COMPLETION_TIMESTAMPS"

#define dat_evd_enable_timestamps(evd) dat_extension_op((evd), DAT_TIMESTAMP_ENABLE_OP)
#define dat_evd_disable_timestamps(evd) dat_extension_op((evd), DAT_TIMESTAMP_DISABLE_OP)

/* These take a pointer to a DTO completion from our provider. The clock is NONE without a time. */
#define DAT_EVENT_TIMESTAMP(event) ((event)->event_extension_data[DAT_TIMESTAMP_TIME_WORD])
#define DAT_EVENT_CLOCK(event) \
    ((DAT_TIMESTAMP_CLOCK)(event)->event_extension_data[DAT_TIMESTAMP_CLOCK_WORD])
