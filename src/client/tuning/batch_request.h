/* What the caller of measurer.h passes in. */
#pragma once

#include "protocol/tvm/value.h"

struct measurer_options {
    const char *tracker_host, *tracker_key;
    int tracker_port, priority;
    int lease_limit;
    double timeout_seconds; /* for one sample of a candidate; 0 means none */
    double cooldown_seconds;
    double min_sample_seconds; /* this and the next two apply to timings, not to screenings */
    uint32_t min_call_count, min_sample_count;
    bool flushes_cache;
};

struct batch_candidate {
    struct span module, signature;
    const char *module_suffix;
};

struct batch_request {
    /* If baseline_seconds is positive, the baseline follows the last candidate. */
    const struct batch_candidate *candidates;
    int candidate_count;
    double baseline_seconds;
    int device_type;
    uint64_t task_id;
    struct span task;
    bool compares_outputs; /* with each other, since the task has no reference */
    /* If set, nothing is measured: one device calls this function, which returns a string. */
    const char *query_function;
};
