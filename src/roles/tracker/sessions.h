/* Infers each device's sessions and their outcomes from the protocol's events. */
#pragma once

#include "roles/tracker/context.h"

/* Except for sessions_log_losses(), the device must have a connection. */
void sessions_record_report(struct device *device, json_t *report_members,
                            const struct server_report *report);
void sessions_record_offer(struct device *device);
void sessions_record_grant(struct device *device, const struct peer *client, const char *user,
                           bool is_targeted);
/* For an outcome that the server will not report. Does nothing without an open grant. */
void sessions_close_grant(struct device *device, enum session_outcome outcome);
void sessions_record_disconnect(struct device *device);

/* Logs the devices that have been lost or have returned. Call it every second. */
void sessions_log_losses(const struct registry *registry);
