/*
 * Reads what a client sends behind a call that is still running, and buffers it for the worker.
 * Otherwise the socket fills up, and the client's FIN waits behind its data.
 */
#pragma once

#include "session/shared_state.h"

/* `on_failure` must end the session; the error message says why. */
void read_ahead_start(int client_fd, struct shared_state *shared, int shared_fd,
                      void (*on_failure)());
void read_ahead_stop();
