/* Sleeping, waking and accounting for threads. */
#pragma once

#include <stdatomic.h>

/* Blocks while *word equals `value`. It may wake spuriously. */
void futex_wait(atomic_int *word, int value);
void futex_wake(atomic_int *word);

/* A descriptor that is readable from a signal until it is cleared. Sets errno on failure. */
int wakeup_fd_open();
void wakeup_fd_signal(int wakeup_fd);
void wakeup_fd_clear(int wakeup_fd);

struct resource_usage {
    double cpu_seconds;                /* this thread's CPU time */
    long preemptions, own_preemptions; /* of the whole process, and of this thread */
    long page_faults;
};

struct resource_usage get_resource_usage();
