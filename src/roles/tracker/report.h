/* Encodes the tracker's state, with the members that rpcstack(1) lists under STATUS. */
#pragma once

#include "roles/tracker/context.h"

/* {"devices", "queues", "sessions", "history"}, and "trouble" if drains cannot be saved. */
json_t *report_encode_status(const struct tracker *tracker);
/* The reply to QUERY_DEVICES: the devices, without their sessions and holders. */
json_t *report_encode_devices(const struct registry *registry);
/* The reply to QUERY_KEY_STATUS. */
json_t *report_encode_key_status(const struct tracker *tracker, const char *key);
