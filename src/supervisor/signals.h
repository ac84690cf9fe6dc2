/* What each signal means to the supervisor: pass it to run's command, reload, or stop. */
#pragma once

#include "os/signals.h"
#include "supervisor/stack.h"

int signals_watch(struct stack *watched, exit_handler *on_child_exit);
