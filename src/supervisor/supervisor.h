/* The supervisor: keeps a stack in the state that its plan describes. */
#pragma once

#include "config/plan.h"

struct supervisor_options {
    const char *name;     /* nullptr if it is to have no control socket */
    const char *log_file; /* which standard error already refers to, or nullptr */
    int original_stderr;  /* the standard error for run's command, or -1 */
};

/*
 * Supervises until the stack has stopped and all its processes have exited. Returns the exit
 * status, or -1 with the cause in get_error_message().
 */
int supervisor_run(const struct plan_request *request, struct plan *plan,
                   const struct supervisor_options *options);
