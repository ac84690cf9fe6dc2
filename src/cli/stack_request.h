/* Requests to a running stack, through its control socket. */
#pragma once

#include "cli/command.h"
#include "protocol/control/control.h"
#include "roles/stack_status.h"

/* The value of --name, or its default. */
const char *get_stack_name(const struct settings *flags);
/* Sets `status` from the reply. Fails with ERROR_NOT_RUNNING if there is no such stack. */
int send_stack_request(const struct settings *flags, const struct control *request,
                       struct stack_status *status);
int request_status(const struct settings *flags, struct stack_status *status);
/* What a command returns after either has failed. */
int get_request_exit_status();
