/* Runs a user's command, and then its stop command. */
#include "roles/command/command.h"

#include "base/error.h"
#include "base/log.h"
#include "base/output_capture.h"
#include "roles/command/tracker_watch.h"
#include "roles/role.h"

#include <errno.h>
#include <sysexits.h>

enum { STATUS_NOT_EXECUTABLE = 126, STATUS_NOT_FOUND = 127 };

static struct {
    const struct settings *settings;
    double grace_seconds, join_timeout;
    pid_t command_pid; /* 0 unless the command or the stop command runs */
    bool is_stopping, is_in_stop_command;
    bool is_ending_descendants, is_killing; /* with TERM first, and KILL after the deadline */
    const char *pending_stop_command;
    int exit_status;
    bool has_exit_status;
    ev_timer deadline;

    /* For a command server. */
    struct tracker_watch watch;
    struct output_capture
        output; /* a pipe, since an inherited descriptor would not follow log rotation */
    int output_fd;
} self;

static bool is_command_server()
{
    return self.settings->command;
}

static void set_exit_status_once(int status)
{
    if (!self.has_exit_status)
        self.exit_status = status;
    self.has_exit_status = true;
}

static int spawn_shell(const char *command)
{
    char *argv[] = {"/bin/sh", "-c", (char *)command, nullptr};
    pid_t pid = spawn_program(argv, self.output_fd, true);
    self.command_pid = MAX(pid, 0);
    return pid > 0 ? 0 : -1;
}

/* Once no descendant is left, runs the stop command or exits. */
static void advance_shutdown()
{
    if (kill_children(self.is_killing ? SIGKILL : 0, nullptr) > 0)
        return;
    const char *command = role_is_orphan() ? nullptr : self.pending_stop_command;
    self.pending_stop_command = nullptr;
    self.is_in_stop_command = command;
    self.is_ending_descendants = self.is_killing = false;
    if (command && spawn_shell(command) == 0)
        timer_arm(&self.deadline, self.grace_seconds);
    else
        loop_finish(self.exit_status);
}

static void on_deadline(struct ev_loop *, ev_timer *, int)
{
    self.is_ending_descendants = self.is_killing = true;
    advance_shutdown();
}

static void end_descendants()
{
    tracker_watch_stop(&self.watch);
    self.is_ending_descendants = true;
    /* A shell exits at once on TERM, but the server that it ran gets the whole grace period. */
    if (!(self.is_stopping && is_command_server() && ev_is_active(&self.deadline)))
        timer_arm(&self.deadline, self.join_timeout);
    kill_children(SIGTERM, nullptr);
    advance_shutdown();
}

/* The supervisor logs the error, and restarts this child. */
static void report_error(const char *error)
{
    if (!self.is_stopping)
        role_send(&(struct control){CONTROL_ERROR, .error = error});
}

static void on_child_exit(pid_t pid, int wait_status)
{
    if (pid != self.command_pid) {
        if (self.is_ending_descendants)
            advance_shutdown();
        return;
    }
    self.command_pid = 0;
    if (is_command_server() && wait_status == 0 && !self.is_stopping) {
        tracker_watch_detach(&self.watch); /* it may have launched a server, as on a phone */
        return;
    }
    AUTO_FREE char *description = describe_exit(wait_status);
    AUTO_FREE char *error = format_string("the command %s", description);
    if (is_command_server() && !self.is_stopping)
        report_error(error);
    else if (self.is_in_stop_command && wait_status != 0)
        log_warning("the stop command %s", description);
    set_exit_status_once(is_command_server() ? EXIT_FAILURE : get_shell_status(wait_status));
    self.is_stopping = true;
    end_descendants();
}

static void forward_signal(int signal)
{
    if (self.command_pid)
        kill(is_command_server() ? -self.command_pid : self.command_pid, signal);
}

static void stop_with_signal(int signal)
{
    if (role_is_orphan()) {
        self.is_stopping = true;
        ev_invoke(event_loop, &self.deadline, EV_TIMER);
    } else if (!self.is_stopping) {
        self.is_stopping = true;
        forward_signal(signal);
        forward_signal(SIGCONT);
        timer_arm(&self.deadline, self.grace_seconds);
        if (!self.command_pid) {
            set_exit_status_once(EXIT_FAILURE);
            end_descendants();
        }
    }
}

static void request_stop()
{
    stop_with_signal(SIGTERM);
}

static void handle_control_message(const struct control *message)
{
    enum control_kind kind = message->kind;
    if (kind == CONTROL_STOP_BY_SIGNAL)
        stop_with_signal((int)message->signal);
    else if (kind == CONTROL_FORWARD_SIGNAL)
        forward_signal((int)message->signal);
    if (self.is_stopping || !is_command_server())
        return;
    if (kind == CONTROL_RETIRE)
        tracker_watch_retire(&self.watch);
    else if (kind == CONTROL_KICK)
        tracker_watch_kick(&self.watch);
    else if (kind == CONTROL_DRAIN || kind == CONTROL_RESUME)
        tracker_watch_set_drained(&self.watch, kind == CONTROL_DRAIN);
}

static void launch_server()
{
    self.pending_stop_command = self.settings->stop_command;
    if (spawn_shell(self.settings->command) < 0)
        role_exit_fatal();
}

static void restart_server(const char *reason)
{
    report_error(reason);
    request_stop();
}

/* Unlike role_exit_fatal(), this ends the server and runs the stop command first. */
static void on_fatal_error()
{
    set_exit_status_once(EX_CONFIG);
    restart_server(get_error_message());
}

static void on_session_active()
{
    role_send_event(CONTROL_IN_SESSION);
}

static int start_command_server(const struct setup *setup)
{
    static const struct watch_handlers handlers = {
        .on_tracker_unavailable = role_report_awaiting_peer,
        .on_tracker_connected = launch_server,
        .on_registered = role_report_ready,
        .on_restart_required = restart_server,
        .on_fatal_error = on_fatal_error,
        .on_session_active = on_session_active,
        .on_idle = request_stop,
    };
    const struct settings *settings = &setup->settings;
    struct watch_options options = {settings->tracker, settings->key,         setup->port,
                                    setup->shares_key, settings->max_session, setup->drained};
    if ((self.output_fd = output_capture_open(&self.output)) < 0)
        return -1;
    tracker_watch_start(&self.watch, &options, &handlers);
    return 0;
}

static void launch_in_foreground(char *const argv[])
{
    pid_t pid = spawn_program(argv, -1, false);
    if (pid < 0) {
        loop_finish(errno == ENOENT ? STATUS_NOT_FOUND : STATUS_NOT_EXECUTABLE);
        log_error("%s", get_error_message());
        return;
    }
    self.command_pid = pid;
    setpgid(0, 0); /* the terminal's signals are for the command, which stays in its group */
    role_report_ready();
}

/* With a log file, `original_stderr` is the standard error that the stack was started with. */
static int start_command(const struct setup *setup, int original_stderr)
{
    self.settings = &setup->settings;
    self.grace_seconds = setup->grace;
    self.join_timeout = setup->join_timeout;
    ev_init(&self.deadline, on_deadline);
    adopt_orphans();
    if (original_stderr >= 0)
        dup2(original_stderr, STDERR_FILENO);
    close_fd(&original_stderr);
    for (size_t i = 0; i < setup->variables.count; i++)
        putenv(setup->variables.items[i]);
    if (is_command_server())
        return start_command_server(setup);
    launch_in_foreground(setup->argv.items);
    return 0;
}

static json_t *create_report()
{
    return tracker_watch_encode_report(&self.watch);
}

static int command_main(int channel)
{
    static const struct role role = {.start = start_command,
                                     .stop = request_stop,
                                     .on_message = handle_control_message,
                                     .report = create_report,
                                     .on_child_exit = on_child_exit};
    int status = role_run(&role, channel);
    output_capture_close(&self.output);
    return status;
}

const struct entry command_server_entry = {"foreign", command_main};
const struct entry command_entry = {"command", command_main, .keeps_descriptors = true};
