/* Monitors and controls a command server, through the tracker that it registers with. */
#pragma once

#include "protocol/tvm/tracker_link.h"

struct watch_options {
    struct endpoint tracker;
    const char *key;
    int port;        /* the one that the command was told to use */
    bool shares_key; /* so only `port` distinguishes it from the stack's other servers */
    double max_session_seconds;
    bool is_drained;
};

struct watch_handlers {
    void (*on_tracker_unavailable)();
    void (*on_tracker_connected)(); /* called once; the time to launch the server */
    void (*on_registered)();
    /* The server must be restarted: it has gone, or that is the only way to end its session. */
    void (*on_restart_required)(const char *reason);
    void (*on_fatal_error)(); /* the options cannot be enforced; the error is set */
    /* After tracker_watch_retire(), one of these is called at each poll. */
    void (*on_session_active)();
    void (*on_idle)();
};

struct tracker_watch {
    struct watch_options options;
    const struct watch_handlers *handlers;
    struct tracker_link link;
    ev_timer poll_timer;
    json_t *preexisting_records; /* of the key's servers before the launch */
    json_t *record;              /* of this server, once it has been seen */
    bool is_launched, is_registered, is_detached, is_retiring;
    bool is_kick_pending, is_kick_sent;
    bool has_reply, is_reply_current; /* current: it is newer than the last command */
    struct watch_reply reply;
    double first_seen_time, absence_deadline;
};

void tracker_watch_start(struct tracker_watch *watch, const struct watch_options *options,
                         const struct watch_handlers *handlers);
/* For a server that is no descendant of the command: it counts as running while it is registered.
 */
void tracker_watch_detach(struct tracker_watch *watch);
/* Has the tracker withhold the server's offers, and waits until it has no session. */
void tracker_watch_retire(struct tracker_watch *watch);
void tracker_watch_set_drained(struct tracker_watch *watch, bool is_drained);
void tracker_watch_kick(struct tracker_watch *watch);
void tracker_watch_stop(struct tracker_watch *watch);

/* A new object for `status`. */
json_t *tracker_watch_encode_report(const struct tracker_watch *watch);
