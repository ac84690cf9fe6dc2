/*
 * Runs a user's command, which has no control channel: the program of `run`, or a command server.
 * This process adopts the command's orphaned descendants, and ends them even if the supervisor is
 * killed. It exits with the command's status.
 */
#pragma once

#include "os/process.h"

extern const struct entry command_entry, command_server_entry;
