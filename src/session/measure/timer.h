/* Times a candidate's calls, and detects samples that other load has disturbed. */
#pragma once

#include "protocol/tvm/measure.h"
#include "runtime/runtime.h"

#include <stdatomic.h>

struct kernel_timer {
    const struct runtime *runtime;
    const struct measure_request *request;
    struct module *module;
    struct function *function;
    const struct value *args;
    int argument_count;
    _Atomic double *deadline; /* the worker kills the executor after this monotonic time */
};

struct sample {
    double seconds;      /* of one call */
    bool is_cold;        /* page faults took a noticeable time, or a driver may have compiled */
    bool is_descheduled; /* a thread was off its processor for a noticeable time, for any reason */
    bool is_preempted;
};

struct timing {
    double seconds; /* a disturbance only adds time, so this is the minimum */
    uint32_t sample_count;
    bool is_undisturbed;
    bool has_repeated; /* there were calls after the first */
};

/* Sets the deadline to `timeout_count` timeouts from now. */
void extend_deadline(const struct kernel_timer *timer, double timeout_count);
/* One call, without warming up. */
int time_first_call(const struct kernel_timer *timer, struct sample *sample);
/* Takes samples until the request is satisfied. `first` counts as one if it is accurate. */
int complete_timing(const struct kernel_timer *timer, struct sample first, struct timing *timing);
