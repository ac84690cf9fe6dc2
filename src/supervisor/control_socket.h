/* Accepts the connections of control commands, for a stack that has a name. */
#pragma once

#include "supervisor/stack.h"

/* Fails if a stack of that name is running. */
int control_socket_open(struct stack *stack);
/* Called periodically. Recreates the socket if it has been removed. */
void control_socket_repair();
/* Sends `error`, unless it is nullptr, to the connections that are still open. */
void control_socket_close(const char *error);
/* Called every few seconds. */
void control_socket_extend_stop_timeout();
