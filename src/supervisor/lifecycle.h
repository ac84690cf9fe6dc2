/* Applies a child's state to its process, and turns the process's messages and exit into events. */
#pragma once

#include "supervisor/stack.h"

/* KILL does not end a process that is blocked in a driver, so that wait has a timeout too. */
enum { KILL_TIMEOUT_SECONDS = 5 };

/* Advances the child, performs its new state's action, and schedules convergence. */
void lifecycle_apply(struct child *child, enum child_event event);
void lifecycle_handle_exit(struct child *child, int wait_status);
/* Called at a fixed interval. Kills a child that has sent nothing for `max_silent_ticks` calls. */
void lifecycle_check_heartbeat(struct child *child, unsigned max_silent_ticks);
/* Sends drain or resume to a running server whose drain state differs from the desired one. */
void lifecycle_send_drain_state(struct child *child);
/* Removes a child that has no process from its stack, and frees it. */
void lifecycle_remove(struct child *child);
