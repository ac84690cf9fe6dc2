/* Makes a plan the stack's desired state: at startup, and when the file has changed. */
#pragma once

#include "supervisor/stack.h"

/*
 * Moves the new children from `plan` to the stack. Takes ownership of `tracker_listener`, which may
 * be -1. After a failure, nothing has changed.
 */
int adopt_plan(struct stack *stack, struct plan *plan, int tracker_listener);

/* Reopens the log file, and applies the configuration file. Fails if there is neither. */
int reload_stack(struct stack *stack);
void reopen_log(struct stack *stack);
