/* Finds what in a plan could not work on this machine, without starting anything. */
#pragma once

#include "config/plan.h"

/* Checks that every child could start. */
int check_plan(const struct plan *plan);
/* Checks that clients that reach the tracker also reach its servers. A stack can run regardless. */
int check_reachability(const struct plan *plan);
