/* Pipelined calls of EXEC_FUNCTION in a session, and the signals that arrive meanwhile. */
#pragma once

#include "base/strings.h"
#include "client/session/session_client.h"
#include "os/signals.h"
#include "protocol/exec/messages.h"

struct exec_client {
    struct session_client session;
    uint64_t function;
    size_t pending_call_count;
    int signal_fd;                 /* -1 until exec_client_watch_signals() */
    struct signal_event forwarded; /* the last signal that was sent to the program */
    double forwarding_time;
    int fatal_signal; /* the signal that made a function fail, or 0 */
};

/* The session must be open. Fails if its server cannot run programs. */
int exec_client_find_function(struct exec_client *client);
/* Until this is called, a signal ends the process. */
int exec_client_watch_signals(struct exec_client *client);

/* Starts sending a call. The payload is borrowed while exec_client_is_sending(). */
int exec_client_send(struct exec_client *client, enum exec_operation operation,
                     struct span payload);
int exec_client_send_list(struct exec_client *client, enum exec_operation operation,
                          const struct strings *list);
bool exec_client_is_sending(const struct exec_client *client);
/* Returns 1 with a reply that is valid until the next call here, 0 if none is complete, or -1. */
int exec_client_receive(struct exec_client *client, struct span *reply);

/*
 * Waits for the socket, a signal, input on `other_fd` or the timeout, and advances the transport.
 * Returns -1 on error. Sets signal->number to 0 if there is no signal.
 */
int exec_client_poll(struct exec_client *client, int other_fd, int timeout_ms,
                     struct signal_event *signal);
/* Fails, and sets fatal_signal, unless the signal may be a duplicate of the forwarded one. */
int exec_client_check_signal(struct exec_client *client, struct signal_event signal);
