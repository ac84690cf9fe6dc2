/* Decides when a stack has started, or has failed to, and reports that. */
#pragma once

#include "supervisor/stack.h"

/* Starts the timer for start_timeout. */
void startup_begin(struct stack *stack);
/* Restarts that timer, unless the user has set start_timeout. */
void startup_extend_timeout(const struct stack *stack);
/* Called after each change. May make the stack ready, or fail it. */
void startup_advance(struct stack *stack);
