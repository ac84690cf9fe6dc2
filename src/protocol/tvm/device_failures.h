/* A device's failures, counted in the same way by its server and by the tracker. */
#pragma once

#include "protocol/outcome.h"

#include <jansson.h>

enum failure_kind {
    FAILURE_LOAD,
    FAILURE_CRASH,
    FAILURE_TIMEOUT,
    FAILURE_UNUSED,
    FAILURE_OTHER,
    FAILURE_KIND_COUNT,
};

/* All zero is a record without failures. */
struct device_failures {
    json_int_t counts[FAILURE_KIND_COUNT];
    char *last_error;
    double last_error_time;
};

/* The end of a session, as a server reports it. */
struct session_end {
    enum session_outcome outcome;
    const char *error; /* or nullptr */
    double seconds;
    json_int_t load_count, failed_load_count; /* of modules */
    bool all_calls_failed; /* the client called the modules' functions, and none succeeded */
};

json_t *session_end_encode(const struct session_end *end);
/* `error` is borrowed from `members`. */
int session_end_decode(json_t *members, struct session_end *end);

bool session_end_all_loads_failed(const struct session_end *end);
/* end->outcome, or OUTCOME_LOAD_FAILED if the client left after all of its loads had failed. */
enum session_outcome session_end_get_outcome(const struct session_end *end);

/* Whether a session with this outcome has failed, whatever it loaded. */
bool outcome_is_failure(enum session_outcome outcome);
const char *failure_kind_get_name(enum failure_kind kind);

/* Returns whether the session had a failure. */
bool device_failures_add_session(struct device_failures *failures, const struct session_end *end);
void device_failures_set_error(struct device_failures *failures, const char *error);
/* Adds "failures", "last_error" and "last_error_seconds" to the object `device`. */
void device_failures_encode(const struct device_failures *failures, json_t *device);
