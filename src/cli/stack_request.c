/* Requests to a stack, and the commands that consist of one: env, reload and down. */
#include "cli/stack_request.h"

#include "base/error.h"
#include "cli/error_report.h"
#include "os/process.h"
#include "os/socket.h"
#include "protocol/control/names.h"
#include "supervisor/environment.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>

constexpr int REPLY_TIMEOUT_SECONDS = 20;

const char *get_stack_name(const struct settings *flags)
{
    return flags->name && *flags->name ? flags->name : "default";
}

static int receive_reply(int fd, struct control *reply)
{
    if (control_receive(fd, reply, nullptr) < 0)
        return wrap_error("the stack did not answer: %s", get_error_message());
    return reply->kind == CONTROL_ERROR ? fail("%s", reply->error) : 0;
}

int send_stack_request(const struct settings *flags, const struct control *request,
                       struct stack_status *status)
{
    AUTO_CLOSE int fd = name_connect(get_stack_name(flags), true, REPLY_TIMEOUT_SECONDS);
    AUTO_CONTROL reply = {};
    if (fd < 0 || control_send(fd, request, -1) < 0 || receive_reply(fd, &reply) < 0)
        return -1;
    return stack_status_decode(reply.kind == CONTROL_STATUS ? reply.status : nullptr, status);
}

int request_status(const struct settings *flags, struct stack_status *status)
{
    return send_stack_request(flags, &(struct control){CONTROL_STATUS_REQUEST}, status);
}

int get_request_exit_status()
{
    return get_error_code() == ERROR_NOT_RUNNING ? report_error(EXIT_NOT_RUNNING) : -1;
}

int command_env(const struct arguments *arguments)
{
    AUTO_STACK_STATUS status = {};
    if (request_status(&arguments->flags, &status) < 0)
        return get_request_exit_status();
    const char *name;
    json_t *value;
    json_object_foreach (status.environment, name, value)
        if (check_printable_variable(name, json_string_value(value)) < 0)
            return -1;
    json_object_foreach (status.environment, name, value)
        printf("%s=%s\n", name, json_string_value(value));
    return EXIT_SUCCESS;
}

int command_reload(const struct arguments *arguments)
{
    AUTO_STACK_STATUS status = {};
    if (send_stack_request(&arguments->flags, &(struct control){CONTROL_RELOAD}, &status) < 0)
        return get_request_exit_status();
    for (size_t i = 0; i < status.child_count; i++)
        if (status.children[i].state == STATUS_FAILED)
            return fail("the file was applied, but %s cannot start: %s", status.children[i].name,
                        status.children[i].trouble);
    return EXIT_SUCCESS;
}

/* The supervisor sends upper bounds for its stop, and closes the socket as it exits. */
static int wait_for_close(int fd)
{
    for (;;) {
        AUTO_CONTROL reply = {};
        if (receive_reply(fd, &reply) < 0)
            return get_error_code() == ERROR_CONNECTION_CLOSED ? 0 : -1;
        set_socket_timeout(fd, (double)reply.stop_timeout_seconds + REPLY_TIMEOUT_SECONDS);
    }
}

/* Never stops the stack that systemd runs, which a CI job's cleanup must not affect. */
int command_down(const struct arguments *arguments)
{
    AUTO_CLOSE int fd =
        name_connect(get_stack_name(&arguments->flags), false, REPLY_TIMEOUT_SECONDS);
    if (fd < 0)
        return get_error_code() == ERROR_NOT_RUNNING ? EXIT_SUCCESS : -1;
    pid_t supervisor = get_peer_pid(fd);
    AUTO_CLOSE int pidfd = open_pidfd(supervisor);
    if (supervisor > 1)
        signal_process(supervisor, pidfd, SIGCONT); /* it may be a suspended job */
    control_send(fd, &(struct control){CONTROL_DOWN}, -1);
    if (wait_for_close(fd) < 0)
        return fail("the stack (pid %d) has not stopped: %s", supervisor, get_error_message());
    if (pidfd >= 0 &&
        poll(&(struct pollfd){pidfd, POLLIN, 0}, 1, REPLY_TIMEOUT_SECONDS * 1000) != 1)
        return fail("the stack (pid %d) closed its control socket, but is still running",
                    supervisor);
    return EXIT_SUCCESS;
}
