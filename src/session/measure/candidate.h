/* Loads, checks and times one candidate. This code runs in an executor, never in the worker. */
#pragma once

#include "session/measure/arguments.h"
#include "session/state.h"

/* The executor shares this with the worker, which must not trust it: a kernel can overwrite it. */
struct executor_report {
    _Atomic double deadline; /* by the monotonic clock */
    atomic_bool is_complete;
    struct measure_reply reply; /* `seconds` is the sum over the timed data sets */
    bool is_pruned;             /* the remaining data sets are not worth their time */
    struct shared_state crash;  /* for the crash handler */
};

struct module_file {
    char *path;
    struct image *image; /* if the worker has linked the file already */
};

void run_candidate(struct session *session, const struct job *job, struct arguments *arguments,
                   const struct module_file *file, struct executor_report *report);
