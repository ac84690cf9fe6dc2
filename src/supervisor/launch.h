/* Starts the process of a child. */
#pragma once

#include "os/process.h"
#include "supervisor/stack.h"

/* For a process that was executed with ENTRY_FLAG. nullptr if there is none of that name. */
const struct entry *entry_find(const char *name);

/* Returns its pid, and sets *channel to our end of the channel to it. */
pid_t launch_child(struct child *child, int *channel);
