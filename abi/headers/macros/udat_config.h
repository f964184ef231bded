/* What dat_ia_open asks for. Our provider is thread-safe either way. */
#ifndef DAT_THREADSAFE
#define DAT_THREADSAFE DAT_FALSE
#endif

#if DAT_VERSION_MAJOR >= 2 && !defined(DAT_EXTENSIONS)
#define DAT_EXTENSIONS 1
#endif
