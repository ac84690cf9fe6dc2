/* The description of itself that an rpcstack server sends in the DEVICE_REPORT member. */
#pragma once

#include "protocol/tvm/device_failures.h"
#include "protocol/tvm/device_state.h"

#include <sys/types.h>

/* Strings are borrowed from the JSON value, and are nullptr where absent. */
struct server_report {
    const char *id; /* random, for each server process */
    const char *name, *board, *runtime, *trouble;
    pid_t supervisor_pid;
    enum device_state state;
    bool is_proxied, is_leaving, is_stopping;

    const char *session_id, *holder; /* of the current session */
    double idle_seconds;

    json_int_t session_count;
    bool has_last_session;
    struct session_end last_session;
};

int server_report_decode(json_t *members, struct server_report *report);
