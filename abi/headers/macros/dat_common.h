#define DAT_HANDLE_NULL ((DAT_HANDLE)0)

/* Annotations for parameters. */
#ifndef IN
#define IN
#endif
#ifndef OUT
#define OUT
#endif
#ifndef INOUT
#define INOUT
#endif

#if DAT_VERSION_MAJOR >= 2
#define DAT_API
#define DAT_EXPORT extern
#define DAT_IA_HANDLE_TO_UL(a) ((unsigned long)(a))
#define DAT_UL_TO_IA_HANDLE(a) ((DAT_IA_HANDLE)(a))
#endif
