/* Forks the stack away from its caller, and relays its announcement. */
#include "cli/detach.h"

#include "base/buffer.h"
#include "base/error.h"
#include "cli/error_report.h"
#include "os/process.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>

static int detach_from_caller(int announcement)
{
    setsid();
    dup2(announcement, STDOUT_FILENO);
    close(STDIN_FILENO);
    open("/dev/null", O_RDWR);
    dup2(STDIN_FILENO, STDERR_FILENO);
    close_from(STDERR_FILENO + 1);
    enable_error_line();
    return DETACHED;
}

static int relay_announcement(pid_t pid, int announcement, const char *log_file)
{
    struct buffer output = {};
    char block[KIB(1)];
    for (ssize_t bytes_read; (bytes_read = read(announcement, block, sizeof block)) > 0;)
        buffer_append(&output, block, (size_t)bytes_read);
    AUTO_FREE char *text =
        format_string("%.*s", (int)buffer_size(&output), output.memory ? output.memory : "");
    buffer_clear(&output);
    const char *error = skip_prefix(text, ERROR_LINE);
    if (*text && !error) {
        const char *lines = text + strspn(text, "\n");
        block_write_signals();
        if (write_all(STDOUT_FILENO, lines, strlen(lines)) == 0)
            return EXIT_SUCCESS;
        set_error("cannot write the output, so the stack is stopped again: %m");
        kill(pid, SIGTERM);
        waitpid(pid, nullptr, 0);
        return -1;
    }
    waitpid(pid, nullptr, 0);
    if (!error)
        return fail("the stack exited before it was ready; see %s", log_file);
    return fail("%.*s (the log is %s)", (int)strcspn(error, "\n"), error, log_file);
}

int detach_stack(const char *log_file)
{
    int pipe_fds[2];
    pid_t pid = pipe2(pipe_fds, O_CLOEXEC) < 0 ? -1 : fork();
    if (pid < 0)
        return fail("cannot detach: %m");
    if (pid == 0)
        return detach_from_caller(pipe_fds[1]);
    close(pipe_fds[1]);
    AUTO_CLOSE int announcement = pipe_fds[0];
    return relay_announcement(pid, announcement, log_file);
}
