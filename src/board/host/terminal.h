/* Lets one login at a time prompt at the user's terminal, for a password or about a host key. */
#pragma once

#include "base/util.h"

/* The process group that a command must join to prompt, or 0 if the stack is in the background. */
pid_t terminal_get_foreground_group();
/* Returns a descriptor that holds the lock until it is closed, or -1 if another login holds it. */
int terminal_try_lock();
