/* An adapter's handle must have been through dats_get_ia_handle. */
#define DAT_HANDLE_TO_PROVIDER(handle) (*(DAT_PROVIDER **)(handle))
