/* Messages between the supervisor, its children, their workers and the control commands. */
#pragma once

#include "base/strings.h"

#include <jansson.h>

/* A comment names the member of struct control that the kind carries, if it has one. */
enum control_kind {
    /* To a child. */
    CONTROL_SETUP, /* `setup`; always the first message */
    CONTROL_PING,
    CONTROL_REPORT_REQUEST, /* `report.sequence` */
    CONTROL_RETIRE,         /* finish the session, then exit */
    CONTROL_FORWARD_SIGNAL, /* `signal`, for run's command */
    CONTROL_STOP_BY_SIGNAL, /* `signal`; also starts the command's grace period */
    CONTROL_REOPEN_LOG,     /* `log_file` */

    /* From a control command to the supervisor, and from there to a child. All have `selection`. */
    CONTROL_DRAIN,
    CONTROL_RESUME,
    CONTROL_KICK,
    CONTROL_FORGET,

    /* From a child or a worker. */
    CONTROL_HEARTBEAT,
    CONTROL_READY,
    CONTROL_AWAITS_PEER,    /* ready, except that its tracker or proxy is unreachable */
    CONTROL_START_PHASE,    /* `start_phase`: what delays readiness, or "" */
    CONTROL_START_DELAY,    /* restarts the default start timeout */
    CONTROL_ADDRESS,        /* `address` */
    CONTROL_HOLDS_DATA,     /* a restart would lose state */
    CONTROL_IN_SESSION,     /* retiring is delayed until the session ends */
    CONTROL_REPORT_PENDING, /* the report is large, so the supervisor extends its timeout */
    CONTROL_REPORT,         /* `report` */
    CONTROL_ERROR,          /* `error`; also the reply to a request that failed */

    /* Requests from a control command or the web role, and their replies. */
    CONTROL_STATUS_REQUEST,
    CONTROL_RELOAD,
    CONTROL_DOWN,
    CONTROL_STATUS,   /* `status` */
    CONTROL_STOPPING, /* `stop_timeout_seconds` */

    /* To a worker. Both have `worker`. */
    CONTROL_PREPARE,
    CONTROL_SESSION,

    CONTROL_KIND_COUNT,
};

struct control {
    enum control_kind kind;
    union {
        int64_t signal, stop_timeout_seconds;
        const char *error, *log_file, *start_phase;
        json_t *status;
        struct {
            const char *host;
            int64_t port;
        } address;
        struct {
            int64_t sequence;
            json_t *document;
        } report;
        struct {
            struct strings children; /* by name */
            json_t *device_ids;      /* an array of the tracker's ids, or nullptr */
        } selection;
        struct {
            const char *child_name;
            json_t *encoded; /* see setup.h */
        } setup;
        struct {
            int64_t server_pid;
            json_t *encoded_options; /* see session/worker.h */
        } worker;
    };
    json_t *storage; /* owns the strings and documents of a received message */
};

/* Returns a new value for message.h. `message` is borrowed. */
json_t *control_encode(const struct control *message);
/* Takes ownership of `value`. `message` must be cleared even after a failure. */
int control_decode(json_t *value, struct control *message);
void control_clear(struct control *message);

#define AUTO_CONTROL __attribute__((cleanup(control_clear))) struct control

/* These block. They transfer `passed_fd` too, unless it is -1 or nullptr. */
int control_send(int socket, const struct control *message, int passed_fd);
int control_receive(int socket, struct control *message, int *passed_fd);

json_t *strings_encode(const struct strings *list);
struct strings strings_decode(const json_t *array);
