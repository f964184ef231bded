/* Timing for the benchmark programs, done as dat-perf does it: one reading of the clock for each
 * exchange, taken while the message is in flight. */
#ifndef TIMING_H
#define TIMING_H

#include "../examples/example.h"
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static inline int by_value(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Room for the readings, with its pages already in place. */
static inline double *new_readings(int count)
{
    double *readings = malloc(count * sizeof *readings);
    require(readings != NULL, "out of memory");
    for (int at = 0; at < count; at++) readings[at] = -1;
    return readings;
}

/* The median gap between readings in microseconds, leaving out the first tenth as a warm-up. */
static inline double median_gap_us(double *readings, int count)
{
    int first = count / 10, gaps = count - first - 1;
    for (int at = 0; at < gaps; at++) readings[at] = readings[first + at + 1] - readings[first + at];
    qsort(readings, gaps, sizeof *readings, by_value);
    return readings[gaps / 2] * 1e6;
}

/* Forks, and pins the two processes to the first two processors allowed. Returns as fork does. */
static inline pid_t fork_pinned(void)
{
    pid_t child = fork();
    require(child >= 0, "cannot fork");
    if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
    cpu_set_t allowed, chosen;
    sched_getaffinity(0, sizeof allowed, &allowed);
    require(CPU_COUNT(&allowed) >= 2, "needs two processors");
    int cpu = 0;
    for (int skip = child == 0; !CPU_ISSET(cpu, &allowed) || skip--;) cpu++;
    CPU_ZERO(&chosen);
    CPU_SET(cpu, &chosen);
    require(sched_setaffinity(0, sizeof chosen, &chosen) == 0, "cannot pin");
    return child;
}

static inline void await_child(pid_t child)
{
    int status = -1;
    waitpid(child, &status, 0);
    require(status == 0, "the other process failed");
}

#endif
