/* Statistics and log lines for a server's finished sessions. */
#pragma once

#include "slot/slot.h"

void session_stats_init();
void session_stats_record(const struct session_record *record);
void session_stats_record_unused_grant();
/* Adds the count, the last session and the time since then to a device's report. */
void session_stats_describe(json_t *report);
/* Adds the counts of failures and outcomes. A tracker counts both itself. */
void session_stats_describe_totals(json_t *report);
