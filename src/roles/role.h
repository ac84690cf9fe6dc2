/*
 * What every child of the supervisor does, whatever its role: receive its setup, answer pings,
 * report, and stop on TERM or when its channel closes.
 */
#pragma once

#include "os/signals.h"
#include "protocol/control/control.h"
#include "protocol/control/setup.h"

struct role {
    bool has_many_connections; /* may hold thousands of connections */
    /* `listener` is the port that the supervisor bound, or -1. The setup stays valid. */
    int (*start)(const struct setup *setup, int listener);

    /* The rest are optional. */
    void (*stop)(); /* must lead to loop_finish(); may be called again */
    void (*on_message)(const struct control *message); /* any other message from the supervisor */
    json_t *(*report)();                               /* a new object for `status` */
    exit_handler *on_child_exit;
};

/* The body of a role's entry. */
int role_run(const struct role *role, int channel);

void role_send(const struct control *message);
/* Sends a message that has no members. */
void role_send_event(enum control_kind kind);
/* Reports that the role can serve. Idempotent. */
void role_report_ready();
/* Reports that it waits only for its tracker or proxy, unless it has been ready. */
void role_report_awaiting_peer();
/* Sends the error message to the supervisor, and exits with the status that delays a restart. */
void role_exit_fatal();
/* For long work, during which pings go unanswered, so that hang_timeout does not expire. */
void role_send_heartbeat();
/* The same, cheap enough to call for every chunk of that work. */
void role_send_throttled_heartbeat();
/* True once the supervisor is gone. */
bool role_is_orphan();

/* Opens the log as the settings specify. */
void role_open_log(const char *source, const struct settings *settings);
