/* The input and the result of plan_make(). */
#pragma once

#include "base/strings.h"
#include "config/spec.h"

struct plan_request {
    const struct raw_settings *flags;
    bool is_single_role; /* for `tracker`, `server` and the like, and not a whole stack */
    enum role_id role;
    const struct strings *command; /* run's, or nullptr */
    const char *inherited_tracker; /* HOST:PORT of a tracker that run inherits, or nullptr */
    /* Flags of the TVM program that the command replaces. If TVM ignores one, so does the plan. */
    const char *tvm_flags;
};

struct plan {
    struct settings settings;    /* of the stack as a whole */
    struct child_spec *children; /* in the order of starting */
    bool uses_inherited_tracker;
    struct strings warnings; /* about ignored `tvm_flags` */
};
