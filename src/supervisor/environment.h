/* The environment variables that hold a stack's addresses, as new lists of NAME=VALUE. */
#pragma once

#include "supervisor/stack.h"

/* What a starting command prints once ready, and `env` prints again. */
struct strings get_stack_variables(const struct stack *stack);
/*
 * Fails unless `value` means the same to a shell that sources NAME=value as to a program that reads
 * the line. No quoting suits both: $GITHUB_ENV, for one, would keep the quotes.
 */
int check_printable_variable(const char *name, const char *value);
/* The variables for run's command, or for a command server. */
struct strings get_command_variables(const struct child *child);
