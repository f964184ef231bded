/* Preloaded under Intel MPI 2018. On some machines its start-up calls strtok(NULL, ...) before any
 * other strtok, on every fabric, which crashes glibc's. This one returns null instead. */
#include <string.h>

char *strtok(char *text, const char *separators)
{
    static char *rest;
    return text || rest ? strtok_r(text, separators, &rest) : NULL;
}
