/* The host program may have threads and signal handlers, so the stack runs in a fresh process. */
#include <rpcstack/stack.h>

#include "base/error.h"
#include "os/process.h"
#include "os/symbols.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>

struct rpcstack {
    pid_t owner_pid, supervisor_pid;
    int pidfd; /* or -1; the host program may reap the supervisor, which frees its pid */
    char announcement[PIPE_BUF + 1];
    const char *host, *port, *key, *error;
};

/* The program that was built or installed with this library. `path` is the result's buffer. */
static const char *find_program(char path[PATH_MAX])
{
    const char *override = secure_getenv("RPCSTACK_PROGRAM");
    if (override && *override)
        return override;
    char file[PATH_MAX];
    const char *library_path = find_mapped_file(find_program);
    if (library_path && realpath(library_path, file) &&
        skip_prefix(get_basename(file), "librpcstack.so")) {
        static const char *const patterns[] = {"%.*srpcstack", "%.*s../bin/rpcstack"};
        for (size_t i = 0; i < COUNT(patterns); i++)
            if (snprintf(path, PATH_MAX, patterns[i], (int)(get_basename(file) - file), file) <
                    PATH_MAX &&
                access(path, X_OK) == 0)
                return path;
    }
    return access(RPCSTACK_PROGRAM, X_OK) == 0 ? RPCSTACK_PROGRAM : "rpcstack";
}

static int spawn_supervisor(rpcstack *stack, const char *const flags[], int output)
{
    size_t count = 0;
    while (flags && flags[count])
        count++;
    char path[PATH_MAX], parent[32];
    const char *program = find_program(path);
    snprintf(parent, sizeof parent, "--parent=%d", stack->owner_pid);
    const char *argv[count + 4];
    memcpy(argv, (const char *[]){program, "up", parent}, 3 * sizeof(char *));
    for (size_t i = 0; i <= count; i++)
        argv[3 + i] = flags ? flags[i] : nullptr;

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO) != 0 ||
        posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0) != 0) {
        posix_spawn_file_actions_destroy(&actions);
        return fail_out_of_memory();
    }
    /* A new session leaves Ctrl-C to the host program. */
    posix_spawnattr_t attributes;
    sigset_t empty_mask;
    sigemptyset(&empty_mask);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &empty_mask);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    errno = posix_spawnp(&stack->supervisor_pid, program, &actions, &attributes, (char **)argv,
                         environ);
    int status = errno ? fail("cannot run %s: %m; set RPCSTACK_PROGRAM to its path", program) : 0;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return status;
}

/* The announcement arrives in one write. EOF may never come if another thread has forked. */
static void read_announcement(rpcstack *stack, int input)
{
    while (read(input, stack->announcement, PIPE_BUF) < 0 && errno == EINTR)
        continue;
    for (char *rest = stack->announcement, *line; (line = strsep(&rest, "\n"));) {
        const char *names[] = {
            "TVM_TRACKER_HOST=", "TVM_TRACKER_PORT=", "TVM_TRACKER_KEY=", "RPCSTACK_ERROR="};
        const char **values[] = {&stack->host, &stack->port, &stack->key, &stack->error};
        for (size_t i = 0; i < COUNT(names); i++)
            if (skip_prefix(line, names[i]))
                *values[i] = skip_prefix(line, names[i]);
    }
}

rpcstack *rpcstack_start(const char *const flags[])
{
    int pipe_fds[2];
    if (pipe2(pipe_fds, O_CLOEXEC) < 0)
        return fail_null("cannot start a stack: %m");
    AUTO_CLOSE int input = pipe_fds[0], output = pipe_fds[1];
    rpcstack *stack = calloc(1, sizeof *stack);
    if (!stack)
        return fail_null("cannot start a stack: %m");
    stack->owner_pid = getpid();
    if (spawn_supervisor(stack, flags, output) < 0) {
        free(stack);
        return nullptr;
    }
    stack->pidfd = open_pidfd(stack->supervisor_pid);
    close_fd(&output);
    read_announcement(stack, input);
    if (stack->host && stack->port && stack->key)
        return stack;
    set_error("%s", stack->error ? stack->error
                                 : "the stack exited before it was ready, or has no tracker");
    rpcstack_stop(stack);
    return nullptr;
}

const char *rpcstack_host(const rpcstack *stack)
{
    return stack->host;
}

int rpcstack_port(const rpcstack *stack)
{
    return (int)strtol(stack->port, nullptr, 10);
}

const char *rpcstack_key(const rpcstack *stack)
{
    return stack->key;
}

void rpcstack_stop(rpcstack *stack)
{
    if (!stack)
        return;
    if (stack->owner_pid ==
        getpid()) { /* a forked copy of the host must not stop its parent's stack */
        int signal_status = signal_process(stack->supervisor_pid, stack->pidfd, SIGTERM);
        while (signal_status == 0 && waitpid(stack->supervisor_pid, nullptr, 0) < 0 &&
               errno == EINTR)
            continue;
    }
    close_fd(&stack->pidfd);
    free(stack);
}
