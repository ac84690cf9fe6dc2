/* A stack's status in Prometheus's text format. */
#pragma once

#include "roles/stack_status.h"

/* Returns a new string. Reorders status->devices. */
char *format_metrics(struct stack_status *status);
