/* The host's end of the dialogue with bootstrap.sh, which ends with the agent running. */
#pragma once

#include "base/buffer.h"
#include "board/host/agent_files.h"

/* Zero-initialise it, and set `token` and `work_directory`. */
struct bootstrap {
    char token[17];
    const char *work_directory; /* the last directory to try for the agent, or nullptr */
    struct buffer output;       /* bytes to send to the script */

    bool has_script_started, has_agent_started;
    char *directory_errors; /* why directories could not hold the agent, or nullptr */

    char line[KIB(1)];
    size_t line_size;
    char last_foreign_line[128]; /* such as a banner or a prompt, even without its newline */
    struct agent_files agents;
    bool has_incompatible_agent; /* one was intact and executable, but did not run */
};

/* Processes output of the login command. Lines that lack the token are skipped. */
int bootstrap_receive(struct bootstrap *bootstrap, const char *data, size_t size);
/* Returns the path of an agent to compile before the next login, or nullptr if none would help. */
const char *bootstrap_get_missing_agent(const struct bootstrap *bootstrap);
void bootstrap_clear(struct bootstrap *bootstrap);
