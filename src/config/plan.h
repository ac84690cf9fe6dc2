/* Turns a command, its flags and its file into the list of children to supervise. */
#pragma once

#include "config/plan_types.h"

/* The plan must be all zero, and is to be cleared even after a failure. */
int plan_make(const struct plan_request *request, struct plan *plan);
/* The server whose key and tracker are passed to clients, or nullptr. */
const struct child_spec *plan_get_first_server(const struct plan *plan);
void plan_clear(struct plan *plan);

#define AUTO_PLAN __attribute__((cleanup(plan_clear))) struct plan
