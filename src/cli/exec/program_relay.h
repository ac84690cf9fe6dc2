/* Runs the program on the device, with this process's standard streams and signals. */
#pragma once

#include "cli/exec/calls.h"

struct program_options {
    const struct strings *arguments;
    double timeout;      /* until SIGTERM, in seconds; 0 means never */
    double grace_period; /* from then until SIGKILL */
};

struct program_result {
    int wait_status;
    bool has_timed_out;
    bool has_stream_error; /* it has been logged. A closed pipe is not one */
};

/* Returns once the output has been written, even if the session fails. Call it only once. */
int relay_program(struct exec_client *client, const struct program_options *options,
                  struct program_result *result);
