/* Finds the agent executables that were built or installed with this program. */
#pragma once

#include "base/strings.h"

/* The agents for one board, best first. */
struct agent_files {
    struct strings names; /* on the board */
    struct strings paths; /* on the host */
    char *missing_path;   /* of the next best one, if agent_builder.h can compile it */
};

/* `machine` is the output of `uname -m`, followed by the board's dynamic linkers. */
int agent_files_find(const char *machine, struct agent_files *files);
void agent_files_clear(struct agent_files *files);
/* Returns the path of a file in the directory of the agents, as a new string. */
char *agent_files_get_path(const char *name);
