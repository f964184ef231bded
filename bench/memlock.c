/* Preloaded when Intel MPI is timed on shm where the memlock limit is too low for it.
 *
 * Intel MPI will not start its DAPL fabric unless getrlimit shows 32 MiB, whatever the provider.
 * The shm transport locks no memory, so this shows that much. The limit itself stays in force.
 */
#include <sys/resource.h>

int getrlimit(__rlimit_resource_t resource, struct rlimit *limit)
{
    const rlim_t wanted = 32 << 20;
    int result = prlimit(0, resource, 0, limit);
    if (result == 0 && resource == RLIMIT_MEMLOCK && limit->rlim_cur < wanted) limit->rlim_cur = limit->rlim_max = wanted;
    return result;
}
