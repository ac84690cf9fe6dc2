/* The results of `doctor`: printed step by step, or as one line of JSON at the end. */
#pragma once

#include <jansson.h>

struct findings {
    bool as_json, has_failed;
    json_t *document, *devices;
    json_t *subject, *steps; /* of the current tracker or device; borrowed from `document` */
    double step_start_time;
};

void findings_open(struct findings *findings, const char *tracker, bool as_json);
/* Without a name, the following steps concern the key as a whole. */
void findings_begin_device(struct findings *findings, const char *key, const char *name,
                           const char *address);
/* A negative `status` records the current error message. Returns `status`. */
int findings_add_step(struct findings *findings, const char *step, int status);
/* Records the current device's TVM target. Text that is not a JSON object is ignored. */
void findings_set_target(struct findings *findings, const char *text);
/* For a device that was not tested, such as a busy one. */
void findings_skip_device(struct findings *findings, const char *reason);
/* Returns the exit status. */
int findings_close(struct findings *findings);
