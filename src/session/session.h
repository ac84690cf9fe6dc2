/* The request loop of one session. A worker serves exactly one. */
#pragma once

#include "session/state.h"

/* Serves `client` until the session ends, and records how it ended in session->shared. */
void session_serve(struct session *session, int client, int shared_file);
