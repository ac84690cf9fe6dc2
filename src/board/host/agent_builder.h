/* Compiles an agent on first use, in a package that has the agents' sources but no agents. */
#pragma once

#include <sys/types.h>

struct agent_builder_handlers {
    /* Called periodically while the build runs. */
    void (*on_progress)(const char *phase);
    /* If `status` is -1, the error message says why. */
    void (*on_end)(int status);
};

/* `path` is a missing agent that agent_files_find() reported. */
void agent_builder_start(const char *path, const struct agent_builder_handlers *handlers);
/* Kills the build, if one is running. No handler is called. */
void agent_builder_stop();
void agent_builder_handle_exit(pid_t pid, int wait_status);
