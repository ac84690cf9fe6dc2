/* One supervised child: its desired state, its current state, and the transitions. */
#pragma once

#include "config/spec.h"
#include "protocol/control/channel.h"
#include "roles/stack_status.h"

enum child_state {
    CHILD_DOWN,     /* starts as soon as the planner allows */
    CHILD_STARTING, /* running, but not yet able to serve */
    CHILD_READY,
    CHILD_BACKOFF,  /* between an exit and the next start */
    CHILD_RETIRING, /* told to finish its session and exit */
    CHILD_STOPPING, /* sent TERM */
    CHILD_KILLED,
    CHILD_ENDED,
    CHILD_STATE_COUNT,
};

enum child_event {
    EVENT_NONE,
    /* From the planner. */
    EVENT_START,
    EVENT_RETIRE,
    EVENT_STOP,
    EVENT_KILL,
    /* From the process and its timer. */
    EVENT_READY,
    EVENT_EXIT,
    EVENT_FINISH,  /* the exit of run's command, which is never restarted */
    EVENT_TIMEOUT, /* the current state's timer has expired */
    CHILD_EVENT_COUNT,
};

struct child {
    struct child_spec *spec;
    struct stack *stack;
    struct child *prev, *next;

    /* Desired state. */
    bool is_desired; /* the current plan contains it */
    bool should_drain;
    bool is_new, is_dropped; /* in a plan that is being adopted, and may still be rolled back */

    /* Current state. Only child_advance() changes these. */
    enum child_state state;
    bool was_ever_ready;
    double ready_time;
    unsigned start_count, consecutive_exit_count, failed_start_count;

    /* From its messages and exit statuses. */
    bool exited_fatally; /* its last exit status means that an immediate restart would fail too */
    bool held_data;      /* a shard that held variables must not restart empty without an error */
    char *error;

    /* Kept across restarts, so that no connection is refused. */
    int listener;      /* or -1 */
    struct label host; /* an address at which this machine reaches it */
    int port;

    ev_timer timer;
    struct process {
        pid_t pid; /* 0 once reaped, since the pid may then be reused */
        struct channel channel;
        unsigned silent_ticks;
        bool is_drained, awaits_peer, is_in_session, is_report_pending;
        bool has_reported_error, has_been_ready;
        int64_t requested_sequence, reported_sequence; /* of its last report request and report */
        char start_phase[512]; /* what it waits for before it can be ready, or empty */
        struct child_report report;
    } process;
};

/* Takes ownership of `spec`. The child is desired and down. */
struct child *child_new(struct child_spec *spec);
void child_free(struct child *child);
/* Discards what is known of the previous process, whose channel must be closed. */
void child_reset_process(struct child *child);

bool child_accepts(const struct child *child, enum child_event event);
/* Applies the transition table. Returns false if the current state ignores the event. */
bool child_advance(struct child *child, enum child_event event);

bool child_is_running(const struct child *child);
/* In seconds. */
double child_get_restart_delay(const struct child *child);
/* True if it has never been ready, and has used up its attempts. It is still restarted. */
bool child_has_failed_to_start(const struct child *child);
/* The state that `status` shows. */
enum child_status_state child_get_status_state(const struct child *child);
