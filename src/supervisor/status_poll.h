/* Requests a report from every child, and sends the status once all have replied. */
#pragma once

#include "supervisor/stack.h"

/*
 * Children report after they have handled any earlier message. With `waits_for_transitions`, the
 * reply also waits, up to a timeout, for children that are starting or stopping.
 */
void status_poll_start(struct stack *stack, struct channel *requester, bool waits_for_transitions);
/* Sends the report requests that are due, and replies to each requester whose poll is complete. */
void status_polls_advance(struct stack *stack);
/* Called when `requester` closes. */
void status_polls_cancel(const struct channel *requester);
