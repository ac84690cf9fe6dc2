/*
 * The built-in runtime's thread pool. Its size, affinity and spinning match TVM's and follow the
 * same environment variables, so that timings here match those in deployment.
 */
#pragma once

#include "os/cpus.h"

/* Compiled kernels read this. */
struct parallel_group {
    void *barrier;
    int32_t size;
};

typedef int parallel_task(int id, struct parallel_group *group, void *data);

/* Runs tasks 0 to size - 1 and waits for them. With a size of 0, it uses every active thread. */
int pool_launch(parallel_task *task, void *data, int size);
int pool_wait_at_barrier(int id, struct parallel_group *group);

struct cpu_list {
    int count;
    int ids[CPUS_MAX];
};

/*
 * The modes are TVM's: the big cores (1), the little ones (-1), one of `cpus` for each thread (-2),
 * all of `cpus` for every thread (-3), and otherwise any. It uses `count` threads unless that is 0.
 */
int pool_configure(int64_t mode, int64_t count, const struct cpu_list *cpus);
int pool_get_size();
