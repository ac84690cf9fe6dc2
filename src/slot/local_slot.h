/*
 * A slot on this machine. It keeps a worker waiting, so that a session does not wait for a process
 * to start. The next worker starts only after the previous one and all its descendants have
 * exited, so that it disturbs no measurement.
 */
#pragma once

#include "slot/slot.h"

extern const struct slot local_slot;

/* Returns a new string. */
char *local_slot_get_runtime_name();
/* Continues reading the worker's output, after the on_output handler has paused it. */
void local_slot_resume_output();
