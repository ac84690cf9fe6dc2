/* --help, generated from the tables of commands and settings. All return an exit status. */
#pragma once

#include "cli/command.h"

#include <stdio.h>

int print_command_list(const struct command *commands, FILE *out);
int print_command_help(const struct command *command);
/* `rpcstack help`. `topic` is a manual page, a command, or nullptr for the lists of both. */
int print_help(const struct command *commands, const char *topic);
