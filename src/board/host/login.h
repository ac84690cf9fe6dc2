/* Runs the login command of a board, one process at a time, from its start until it is reaped. */
#pragma once

#include "config/settings.h"

#include <sys/types.h>

struct login_handlers {
    /* Called periodically until the agent starts, with what the login is waiting for. */
    void (*on_progress)(const char *phase);
    /* Takes ownership of the descriptors of the agent's standard output and input. */
    void (*on_agent_start)(int input_fd, int output_fd);
    /*
     * The error message says why. If `was_refused`, an immediate retry would fail too.
     * `missing_agent` is nullptr, or the path of an agent to compile before a retry.
     */
    void (*on_end)(bool was_refused, const char *missing_agent);
};

void login_start(const struct settings *settings, const struct login_handlers *handlers);
bool login_is_running();
/* Closes the command's streams, and kills it after `grace_seconds`. `cause` may be nullptr. */
void login_end(const char *cause, double grace_seconds);
void login_handle_exit(pid_t pid, int wait_status);
