/* The requests that arrive on the control socket. */
#pragma once

#include "supervisor/stack.h"

void handle_control_request(struct stack *stack, struct channel *requester,
                            const struct control *request);
