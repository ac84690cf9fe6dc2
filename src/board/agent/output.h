/* Sends the agent's log lines and its workers' output to the host, which writes the log. */
#pragma once

#include "base/util.h"

void output_send_log_line(int priority, const char *text);
/* Returns false if the link has no capacity. The caller should then stop reading output. */
bool output_send(const char *data, size_t size);
/* Sends buffered output, and returns whether none remains. */
bool output_flush();
