/* Compares the desired with the current state, and chooses events. It has no side effects. */
#pragma once

#include "supervisor/stack.h"

/*
 * Calls `apply` for each event that is due. No event makes another one due, so one pass is enough.
 * Children that have ended stay in the list.
 */
void planner_converge(struct stack *stack, void (*apply)(struct child *, enum child_event));

/* Whether a new server could be offering the device that an old one still has. */
bool may_share_device(const struct child_spec *old, const struct child_spec *replacement);

enum start_result {
    START_PENDING,
    START_LISTENING, /* only a remote tracker or proxy is missing */
    START_READY,
    START_FAILED,
};

/* With START_FAILED, *failed_child is a child that caused the failure. */
enum start_result planner_evaluate_start(const struct stack *stack,
                                         const struct child **failed_child);
