/* Spawns the login command, relays the bootstrap dialogue, and diagnoses failures. */
#include "board/host/login.h"

#include "base/error.h"
#include "base/log.h"
#include "base/output_capture.h"
#include "board/host/bootstrap.h"
#include "board/host/login_command.h"
#include "board/host/terminal.h"
#include "os/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>

constexpr double REPLY_TIMEOUT_SECONDS = 20;
/* For a user to answer a prompt, or for a slow link to deliver the agent. */
constexpr double LONG_TIMEOUT_SECONDS = 120;
constexpr double EXIT_GRACE_SECONDS = 0.5;
constexpr double TERMINAL_RETRY_SECONDS = 0.1;
constexpr double PROGRESS_SECONDS = 0.25;

static struct login {
    const struct settings *settings;
    const struct login_handlers *handlers; /* nullptr unless a login is running */
    pid_t pid;                             /* 0 once reaped */
    int wait_status;
    int input_fd, output_fd, terminal_lock;
    bool is_interactive, is_ending, was_killed, logs_errors;
    char *cause;
    ev_io reader, writer;
    ev_timer deadline, progress;
    struct output_capture errors;
    struct bootstrap bootstrap;
} login;

/* ssh, sudo and adb have one exit status for all errors, so only their messages identify these. */
static const struct refusal {
    const char *pattern, *explanation;
} refusals[] = {
    {"Host key verification failed", "the board's host key is unknown or has changed; check it, "
                                     "and accept it by logging in once with ssh"},
    {"Permission denied (", "the login was refused: the password is wrong, or the board lacks your "
                            "key, which ssh-copy-id would install"},
    {"a terminal is required", "the login command needs a password, and has no terminal"},
    {"device unauthorized",
     "the phone has not authorized this computer; accept the prompt on its screen"},
#define NO_SHELL_V2                                                                                \
    "the device's adbd lacks shell protocol v2 (the feature shell_v2, Android 7 or later), which " \
    "adb needs to transfer binary data; update the device, or use --ssh"
    {"only supports allocating a pty", NO_SHELL_V2},
    {"doesn't support PTY args", NO_SHELL_V2},
};

bool login_is_running()
{
    return login.handlers;
}

static void close_streams()
{
    ev_io_stop(event_loop, &login.reader);
    ev_io_stop(event_loop, &login.writer);
    ev_timer_stop(event_loop, &login.progress);
    close_fd(&login.input_fd);
    close_fd(&login.output_fd);
    close_fd(&login.terminal_lock);
}

static const char *get_command_name()
{
    return login.settings->ssh ? "ssh" : login.settings->adb ? "adb" : "the command";
}

/* Returns, as one line, the command's last output that is neither the script's nor in the log. */
static char *get_last_output()
{
    AUTO_FREE char *errors = output_capture_get_last_lines(&login.errors);
    AUTO_STRINGS lines = split_string(login.logs_errors ? "" : errors, "\r\n");
    if (!login.bootstrap.has_script_started && *login.bootstrap.last_foreign_line)
        strings_add(&lines, login.bootstrap.last_foreign_line);
    return join_strings(&lines, " / ");
}

static char *append_output(const char *text, const char *output)
{
    return *output ? format_string("%s; %s printed: %s", text, get_command_name(), output)
                   : copy_string(text);
}

static const char *describe_phase()
{
    return login.bootstrap.has_script_started
               ? "the login has not finished installing the agent on the board"
               : "the login has not run rpcstack's command: the board may be unreachable, the "
                 "login may be waiting at a prompt, or a startup file may have replaced the shell";
}

static void on_progress_timer(struct ev_loop *, ev_timer *, int)
{
    AUTO_FREE char *output = get_last_output(), *phase = append_output(describe_phase(), output);
    login.handlers->on_progress(phase);
}

static const struct refusal *find_refusal(const char *output)
{
    for (size_t i = 0; i < COUNT(refusals) && !login.bootstrap.has_script_started; i++)
        if (strstr(output, refusals[i].pattern))
            return &refusals[i];
    return nullptr;
}

static void set_login_error(const struct refusal *refusal, const char *output)
{
    const struct bootstrap *bootstrap = &login.bootstrap;
    if (refusal || login.cause)
        set_error("%s", refusal ? refusal->explanation : login.cause);
    else if (bootstrap->directory_errors && !bootstrap->has_agent_started)
        set_error("%s; set --work-dir to a writable directory that is not mounted noexec",
                  bootstrap->directory_errors);
    else if (bootstrap->has_script_started)
        set_error("the link closed");
    else
        set_error("the login ended before the board's shell ran rpcstack's command");
    AUTO_FREE char *exit_description = describe_exit(login.wait_status);
    if (!login.was_killed && !login.cause)
        set_error("%s (%s %s)", get_error_message(), get_command_name(), exit_description);
    AUTO_FREE char *message = append_output(get_error_message(), output);
    set_error("%s", message);
}

static void start_attempt(const struct settings *settings, const struct login_handlers *handlers,
                          bool is_interactive);

static void finish_attempt()
{
    AUTO_FREE char *output = get_last_output();
    const struct refusal *refusal = find_refusal(output);
    bool retries_interactively =
        refusal && !login.is_interactive && !login.cause && terminal_get_foreground_group();
    output_capture_close(&login.errors);
    set_login_error(refusal, output);
    close_streams();
    ev_timer_stop(event_loop, &login.deadline);
    struct bootstrap bootstrap = login.bootstrap;
    free(login.cause);
    const struct settings *settings = login.settings;
    const struct login_handlers *handlers = login.handlers;
    login = (struct login){};
    if (retries_interactively)
        start_attempt(settings, handlers, true);
    else
        handlers->on_end(refusal, bootstrap_get_missing_agent(&bootstrap));
    bootstrap_clear(&bootstrap);
}

void login_end(const char *cause, double grace_seconds)
{
    if (!login_is_running())
        return;
    if (cause && !login.cause)
        login.cause = copy_string(cause);
    close_streams();
    if (login.is_interactive && login.pid && cause && !login.bootstrap.has_script_started)
        kill(login.pid, SIGTERM); /* so that ssh restores the terminal's echo */
    if (!login.is_ending || !login.pid ||
        grace_seconds < ev_timer_remaining(event_loop, &login.deadline))
        timer_arm(&login.deadline, login.pid ? grace_seconds : 0);
    login.is_ending = true;
}

void login_handle_exit(pid_t pid, int wait_status)
{
    if (!login_is_running() || pid != login.pid)
        return;
    login.pid = 0;
    login.wait_status = wait_status;
    /* Output may still be unread, and a surviving descendant may keep the streams open. */
    timer_arm(&login.deadline, login.is_ending ? 0 : EXIT_GRACE_SECONDS);
    login.is_ending = true;
}

static void write_to_script()
{
    struct buffer *output = &login.bootstrap.output;
    ssize_t written =
        buffer_size(output) ? write(login.output_fd, buffer_data(output), buffer_size(output)) : 0;
    if (written > 0 || (written < 0 && errno != EAGAIN))
        buffer_consume(output, written > 0 ? (size_t)written : buffer_size(output));
    io_watch(&login.writer, buffer_size(output) ? EV_WRITE : 0);
    if (login.bootstrap.has_script_started && !login.is_ending) {
        close_fd(&login.terminal_lock);
        timer_arm(&login.deadline, written > 0 ? LONG_TIMEOUT_SECONDS : REPLY_TIMEOUT_SECONDS);
    }
}

static void on_writable(struct ev_loop *, ev_io *, int)
{
    write_to_script();
}

static void hand_over_streams()
{
    int input_fd = take_fd(&login.input_fd), output_fd = take_fd(&login.output_fd);
    close_streams();
    if (!login.is_ending)
        ev_timer_stop(event_loop, &login.deadline);
    if (login.bootstrap.directory_errors)
        log_warning("on the board, %s; using another directory", login.bootstrap.directory_errors);
    free(
        output_capture_get_last_lines(&login.errors)); /* keeps the login's banner out of the log */
    login.logs_errors = true;
    login.handlers->on_agent_start(input_fd, output_fd);
}

static void on_readable(struct ev_loop *, ev_io *, int)
{
    char block[KIB(4)];
    ssize_t bytes_read = read(login.input_fd, block, sizeof block);
    if (bytes_read <= 0)
        login_end(nullptr, EXIT_GRACE_SECONDS);
    else if (bootstrap_receive(&login.bootstrap, block, (size_t)bytes_read) < 0)
        login_end(get_error_message(), EXIT_GRACE_SECONDS);
    else if (login.bootstrap.has_agent_started)
        hand_over_streams();
    else
        write_to_script();
}

/* Never pauses: ssh has one flow-control window for both streams, so that would stall the link. */
static bool on_error_output(const char *data, size_t size)
{
    static struct log_queue queue;
    if (login.logs_errors)
        log_queue_append(&queue, data, size);
    return true;
}

static int spawn_command()
{
    int to_command[2], from_command[2];
    if (pipe2(to_command, O_CLOEXEC) < 0)
        return fail("cannot create a pipe: %m");
    AUTO_CLOSE int child_input = to_command[0];
    login.output_fd = to_command[1];
    if (pipe2(from_command, O_CLOEXEC) < 0)
        return fail("cannot create a pipe: %m");
    AUTO_CLOSE int child_output = from_command[1],
                   child_errors = output_capture_open(&login.errors);
    login.input_fd = from_command[0];
    if (child_errors < 0)
        return -1;
    AUTO_STRINGS command =
        login_command_create(login.settings, login.bootstrap.token, login.is_interactive);
    pid_t pid = spawn_with_streams(command.items, (int[]){child_input, child_output, child_errors},
                                   login.is_interactive ? terminal_get_foreground_group() : 0);
    if (pid < 0)
        return -1;
    login.pid = pid;
    fcntl(login.output_fd, F_SETFL, O_NONBLOCK);
    ev_io_set(&login.reader, login.input_fd, EV_READ);
    ev_io_set(&login.writer, login.output_fd, EV_WRITE);
    ev_io_start(event_loop, &login.reader);
    timer_arm(&login.deadline, login.is_interactive ? LONG_TIMEOUT_SECONDS : REPLY_TIMEOUT_SECONDS);
    return 0;
}

static void try_spawn_command()
{
    if (login.is_interactive && (login.terminal_lock = terminal_try_lock()) < 0)
        timer_arm(&login.deadline, TERMINAL_RETRY_SECONDS);
    else if (spawn_command() < 0)
        login_end(get_error_message(), 0);
}

static void on_deadline(struct ev_loop *, ev_timer *, int)
{
    if (login.is_ending && login.pid) {
        login.was_killed = true;
        kill(-login.pid, SIGKILL);
        kill(login.pid, SIGKILL);
    } else if (login.is_ending) {
        finish_attempt();
    } else if (login.pid) {
        login_end(describe_phase(), EXIT_GRACE_SECONDS);
    } else {
        try_spawn_command();
    }
}

static void start_attempt(const struct settings *settings, const struct login_handlers *handlers,
                          bool is_interactive)
{
    login = (struct login){settings,
                           handlers,
                           .input_fd = -1,
                           .output_fd = -1,
                           .terminal_lock = -1,
                           .is_interactive = is_interactive,
                           .errors.forward = on_error_output,
                           .bootstrap.work_directory = settings->work_dir};
    generate_random_hex(login.bootstrap.token, sizeof login.bootstrap.token);
    ev_init(&login.reader, on_readable);
    ev_init(&login.writer, on_writable);
    ev_init(&login.deadline, on_deadline);
    ev_timer_init(&login.progress, on_progress_timer, 0, PROGRESS_SECONDS);
    ev_timer_start(event_loop, &login.progress);
    try_spawn_command();
}

/* Interactive logins run one at a time, so the first attempt is always in batch mode. */
void login_start(const struct settings *settings, const struct login_handlers *handlers)
{
    start_attempt(settings, handlers, false);
}
