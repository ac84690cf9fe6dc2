/* Cleans up after a child that was killed: its orphaned descendants, and its files. */
#pragma once

#include "supervisor/stack.h"

/* Called before the first child starts. */
void orphans_open(struct stack *stack);
/* Removes what killed servers, of this stack or an earlier one, left in the work directories. */
void orphans_sweep_directories();

/* Records that `child` exited without cleaning up. */
void orphans_record_unclean_exit(const struct child *child);
/* Kills all orphans, and sets stack->has_orphans to whether any remain to be reaped. */
void orphans_kill();
