/* One client's lease of the device: its timeouts, its files, and its outcome. */
#pragma once

#include "session/shared_state.h"
#include "session/worker/worker.h"
#include "slot/slot.h"

/* What all leases of a slot share. All pointers are borrowed. */
struct slot_context {
    const struct settings *settings;
    const struct slot_handlers *handlers;
    struct shared_state *shared;
    int shared_fd;
    struct worker_options worker_options; /* without the members that belong to one session */
    void (*kill_worker)();
};

void lease_init(const struct slot_context *slot_context);

/* Takes ownership of `client_fd`, and passes it to the worker behind `worker_channel`. */
void lease_begin(int client_fd, const struct session_params *params, int worker_channel);
bool lease_is_active();

/* Ends the session, if there is one. `text` is the client's error, or nullptr. */
void lease_abort(enum session_outcome outcome, const char *text);

/* Once the worker has been reaped: sends the client the error, if there is one. */
void lease_handle_worker_exit(const char *exit_description, const char *last_output);
/* Once the worker's descendants have been reaped too: removes the files, and reports the end. */
void lease_end();

/* Adds the session, if there is one, to a device's report. */
void lease_describe(json_t *report);
