/* The host's side of a session on a board: relays one client to the link's data channel. */
#pragma once

#include "slot/slot.h"

/* Takes ownership of `client_fd`. `settings` must outlive the session. */
void session_relay_begin(int client_fd, const struct session_params *params,
                         const struct settings *settings);
bool session_relay_is_active();
/* For the bytes of the link's data channel. */
void session_relay_receive(const char *data, size_t size);
/* Asks the agent to end the session, if there is one. `text` is the client's error, or nullptr. */
void session_relay_abort(enum session_outcome outcome, const char *text);
/* Disconnects the client, after sending it `text` if possible. The session stays active. */
void session_relay_release_client(const char *text);
/* Sets the record's parameters and duration. Returns false if no session was active. */
bool session_relay_end(struct session_record *record);
void session_relay_describe(json_t *report);
