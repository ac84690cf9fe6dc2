/*
 * The children's reports, and the document that `status --json` prints, as C types.
 * Strings and JSON values are borrowed. What is unknown is nullptr, or -1 for a number.
 */
#pragma once

#include "protocol/tvm/device_failures.h"
#include "protocol/tvm/device_state.h"

#define DEVICE_STATE_UNKNOWN DEVICE_STATE_COUNT

struct device_status {
    json_int_t number; /* the tracker's id for the device */
    const char *key, *name, *address, *runtime;
    const char *child; /* of this stack, if that runs the device's server */
    enum device_state state;
    bool is_drained_by_tracker;

    const char *session, *holder, *user, *account, *program;
    double held_seconds, idle_seconds;

    json_int_t failure_counts[FAILURE_KIND_COUNT];
    const char *last_error, *lost_at;
    double last_error_seconds, lost_seconds;
    json_int_t grant_count, recovery_count;
    json_t *recent_sessions;
};

struct shard_status {
    json_int_t step, row_count, byte_count, checkpoint_step;
};

enum child_status_state {
    STATUS_WAITING,
    STATUS_STARTING,
    STATUS_READY,
    STATUS_STOPPING,
    STATUS_FAILED,
    STATUS_STATE_COUNT,
};

const char *child_status_get_state_name(enum child_status_state state);

struct child_status {
    const char *name, *role, *host, *key, *runtime, *trouble;
    json_int_t pid, port, restart_count;
    enum child_status_state state;
    bool is_uncontrollable; /* a command server that cannot be drained or kicked */
    struct shard_status shard;
};

struct waiter_status {
    const char *peer, *user;
    double priority, waited_seconds;
};

struct queue_status {
    const char *key;
    json_int_t free_count, pending_count;
    json_t *waiters; /* an array; see waiter_status_decode() */
};

/* What a child replies to CONTROL_REPORT_REQUEST. Each role fills only its own members. */
struct child_report {
    json_t *document; /* owned */
    const char *trouble;

    /* A server. */
    struct device_status device;
    const char *board;
    bool is_uncontrollable;
    json_t *outcome_counts; /* an object */

    struct shard_status shard;

    /* The tracker. */
    json_t *devices, *queues, *session_counts, *history;
};

struct stack_status {
    json_t *document; /* owned; nullptr unless it was decoded */
    const char *name, *state;
    json_int_t pid;
    double uptime_seconds;
    json_t *environment; /* an object of strings */
    struct child_status *children;
    struct device_status *devices;
    size_t child_count, device_count;
    json_t *queues;         /* an array, which may be large; see queue_status_decode() */
    json_t *session_counts; /* an object, by outcome */
    json_t *history;
};

/* Each fails if a member has the wrong type. A nullptr `document` leaves everything unknown. */
int child_report_decode(json_t *document, struct child_report *report);
int queue_status_decode(json_t *document, struct queue_status *queue);
int waiter_status_decode(json_t *document, struct waiter_status *waiter);
/* `status` must be cleared even after a failure. */
int stack_status_decode(json_t *document, struct stack_status *status);
/* Sets status->devices from a JSON array, with capacity for `spare_count` more. */
int stack_status_decode_devices(json_t *devices, size_t spare_count, struct stack_status *status);

/* Returns a new document. */
json_t *stack_status_encode(const struct stack_status *status);
void stack_status_clear(struct stack_status *status);

#define AUTO_STACK_STATUS __attribute__((cleanup(stack_status_clear))) struct stack_status
