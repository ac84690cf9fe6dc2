/* The agent's event loop: fetches the missing runtimes, and then runs a slot for the host. */
#pragma once

#include "board/link/agent_config.h"

/* Returns the exit status, once the link has closed and the last session has been cleaned up. */
int agent_serve(struct agent_config *config);
