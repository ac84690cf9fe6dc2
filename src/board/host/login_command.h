/* The command line that logs in to a board and runs bootstrap.sh there. */
#pragma once

#include "base/strings.h"
#include "config/settings.h"

/* `token` marks the script's output. If `is_interactive`, ssh may prompt at the terminal. */
struct strings login_command_create(const struct settings *settings, const char *token,
                                    bool is_interactive);
