/* The program that `rpcstack exec` runs as a child of the worker. A session has at most one. */
#pragma once

#include "session/state.h"

/* A program that cannot be executed writes the cause to standard error, and exits 126 or 127. */
int program_start(const struct session *session, char *const arguments[], bool merges_outputs);
/* Takes an exchange_request, and waits for its reply, which is valid until the next call. */
int program_exchange(struct connection *connection, struct span payload, struct span *reply);
