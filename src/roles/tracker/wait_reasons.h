/* Explains why requests wait, where the cause is not ordinary load. */
#pragma once

#include "roles/tracker/context.h"

/* A new string, or nullptr if the devices of `key` are working. */
char *describe_wait_reason(const struct registry *registry, const char *key);
/* Call it every second. No request is logged twice. */
void log_wait_reasons(const struct tracker *tracker);
