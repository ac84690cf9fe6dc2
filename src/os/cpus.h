/* CPU sets and thread affinity. */
#pragma once

#include "base/util.h"

#include <pthread.h>

enum { CPUS_MAX = 1024 };

struct cpus {
    uint64_t bits[CPUS_MAX / 64];
};

static inline void cpus_add(struct cpus *cpus, int cpu)
{
    cpus->bits[cpu / 64] |= (uint64_t)1 << cpu % 64;
}

static inline bool cpus_contain(const struct cpus *cpus, int cpu)
{
    return cpus->bits[cpu / 64] >> cpu % 64 & 1;
}

int cpus_count(const struct cpus *cpus);
bool cpus_overlap(const struct cpus *a, const struct cpus *b);
/* A list such as 0-3,6. */
int cpus_parse(const char *text, struct cpus *cpus);

/* Returns such a list as a new string. */
char *cpus_format(const struct cpus *cpus);

/* The allowed CPUs, fastest first, with the hardware threads of each core adjacent. */
struct cpu_order {
    int count;
    struct cpu_topology {
        int id, core;
        long speed;
    } items[CPUS_MAX];
};
/* The caller frees the result. */
struct cpu_order *cpus_read_order();
/* Sets `share` to one of `count` equal parts of the unreserved CPUs; false if there are too few. */
bool cpus_get_share(const struct cpu_order *order, const struct cpus *reserved, int index,
                    int count, struct cpus *share);
/* The same share of another machine, as a new string that bind_to_cpus() resolves there. */
char *cpus_format_share(int index, int count, const struct cpus *reserved);
#define CPU_SHARE_PREFIX "share "

/* The CPUs that this thread may run on. */
struct cpus get_allowed_cpus();
/* Whether Slurm, taskset or the like allows this thread only some of the online CPUs. */
bool is_affinity_restricted();
void set_thread_affinity(pthread_t thread, const struct cpus *cpus);
/* Sets this thread's affinity, and sizes the kernels' thread pool to match. */
int bind_to_cpus(const char *list);
/* In any unit, or 0 if unknown. */
long get_cpu_max_frequency(int cpu);

/* Differs between machines, and after a reboot, but not between containers. */
struct boot_id {
    char text[37];
};
struct boot_id get_boot_id();
