/* Runs the package's build-agent script. */
#include "board/host/agent_builder.h"

#include "base/error.h"
#include "base/log.h"
#include "base/loop.h"
#include "board/host/agent_files.h"
#include "os/process.h"

#include <signal.h>

constexpr double PROGRESS_SECONDS = 0.25;

static struct {
    const struct agent_builder_handlers *handlers;
    pid_t pid; /* 0 unless a build is running */
    ev_timer progress;
} builder;

static void on_progress_timer(struct ev_loop *, ev_timer *, int)
{
    builder.handlers->on_progress("the agent for the board is still being compiled");
}

void agent_builder_start(const char *path, const struct agent_builder_handlers *handlers)
{
    log_warning("compiling %s for the board; this is done once, and can take a minute",
                get_basename(path));
    AUTO_FREE char *script = agent_files_get_path("build-agent");
    pid_t pid = spawn_program((char *[]){script, (char *)path, nullptr}, STDERR_FILENO, true);
    if (pid < 0) {
        handlers->on_end(-1);
        return;
    }
    builder.handlers = handlers;
    builder.pid = pid;
    ev_timer_init(&builder.progress, on_progress_timer, 0, PROGRESS_SECONDS);
    ev_timer_start(event_loop, &builder.progress);
}

void agent_builder_stop()
{
    if (builder.pid)
        kill(-builder.pid, SIGKILL);
    builder.pid = 0;
    ev_timer_stop(event_loop, &builder.progress);
}

void agent_builder_handle_exit(pid_t pid, int wait_status)
{
    if (pid != builder.pid)
        return;
    builder.pid = 0;
    ev_timer_stop(event_loop, &builder.progress);
    AUTO_FREE char *exit_description = describe_exit(wait_status);
    builder.handlers->on_end(
        wait_status ? fail("cannot compile the agent: build-agent %s", exit_description) : 0);
}
