/* Spawns the program, moves bytes through its pipes, and kills what it leaves running. */
#include "session/functions/program.h"

#include "base/error.h"
#include "base/text.h"
#include "os/process.h"
#include "os/socket.h"
#include "os/thread.h"
#include "protocol/exec/messages.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <sys/wait.h>

/*
 * A descendant such as tee may still be writing when the program exits, and a daemon never closes
 * the pipes. Only time spent on empty pipes counts, so a slow client loses no output.
 */
constexpr double LINGER_SECONDS = 1;
constexpr size_t LINGER_OUTPUT_MAX = MIB(4);

enum program_phase { NOT_STARTED, RUNNING, LINGERING, KILLING, DRAINING };

static struct {
    enum program_phase phase;
    pid_t pid;
    int wait_status;
    bool is_exit_reported;
    int child_event_fd;

    int input_fd; /* like the others, -1 once it is closed */
    struct buffer input;
    bool ends_input;
    size_t consumed_input_size; /* since the last reply */
    size_t peeked_input_size;   /* in the pipe; it counts as consumed only once it is read */
    bool is_input_awaited;      /* so the client must learn at once what has been consumed */

    int output_fds[OUTPUT_COUNT];
    double waited_seconds; /* in the current phase */
    size_t lingering_output_size;
} program;

static void enter_phase(enum program_phase phase)
{
    program.phase = phase;
    program.waited_seconds = 0;
}

/* A handler works even if a library has started threads that do not block the signal. */
static void on_child_signal(int)
{
    int saved_errno = errno;
    wakeup_fd_signal(program.child_event_fd);
    errno = saved_errno;
}

static const char *get_spawn_advice(const char *name, int error)
{
    struct statvfs mount;
    bool exists = access(name, F_OK) == 0;
    if (error == ENOENT && exists)
        return strchr(name, '/')
                   ? "; the file exists, so its interpreter or dynamic linker does not"
                   : "; the name is looked up in PATH unless it begins with ./";
    if (error == ENOEXEC)
        return "; it is built for another architecture, or is a script without #!";
    if (error == EACCES && statvfs(name, &mount) == 0 && mount.f_flag & ST_NOEXEC)
        return "; its file system is mounted noexec, so give the server another --work-dir";
    return "";
}

static void report_spawn_error(int error_fd, const char *name, int error)
{
    AUTO_FREE char *escaped_name = escape_prefix(name, KIB(1)); /* the pipe must not fill */
    dprintf(error_fd, "rpcstack: cannot run %s on the device: %s%s\n", escaped_name,
            strerror(error), get_spawn_advice(name, error));
    program.wait_status = (error == ENOENT ? 127 : 126) << 8;
    enter_phase(DRAINING);
}

/* Returns the worker's end, which never blocks. */
static int open_stream(int *program_end, bool is_input)
{
    int ends[2];
    if (open_sized_pipe(ends, EXEC_CHUNK_SIZE) < 0)
        return -1;
    *program_end = ends[!is_input];
    fcntl(ends[is_input], F_SETFL, O_NONBLOCK);
    return ends[is_input];
}

int program_start(const struct session *session, char *const arguments[], bool merges_outputs)
{
    if (program.phase != NOT_STARTED)
        return fail("the session has already started a program");
    AUTO_CLOSE int input = -1, output = -1, error_output = -1;
    program.output_fds[1] = -1;
    if ((program.child_event_fd = wakeup_fd_open()) < 0 ||
        (program.input_fd = open_stream(&input, true)) < 0 ||
        (program.output_fds[0] = open_stream(&output, false)) < 0 ||
        (!merges_outputs && (program.output_fds[1] = open_stream(&error_output, false)) < 0))
        return fail("cannot create the program's pipes: %m");
    struct sigaction action = {.sa_handler = on_child_signal, .sa_flags = SA_RESTART};
    sigaction(SIGCHLD, &action, nullptr);
    adopt_orphans();
    setenv("PWD", session->work_directory, true);
    int streams[] = {input, output, merges_outputs ? output : error_output};
    enter_phase(RUNNING);
    if ((program.pid = spawn_session_leader(arguments, streams)) < 0)
        report_spawn_error(streams[STDERR_FILENO], arguments[0], errno);
    return 0;
}

/* As with a terminal, a signal that asks for termination goes to the whole process group. */
static void send_signal(int number)
{
    if (program.phase == RUNNING)
        kill(number == SIGUSR1 || number == SIGUSR2 ? program.pid : -program.pid, number);
}

/* Returns the bytes written. Once the program closes the pipe, input stays queued, and so stops. */
static size_t write_input(const char *data, size_t size)
{
    ssize_t written = size > 0 ? write(program.input_fd, data, size) : 0;
    if (written < 0 && errno != EAGAIN)
        close_fd(&program.input_fd);
    program.consumed_input_size += (size_t)MAX(written, 0);
    return (size_t)MAX(written, 0);
}

static void flush_input()
{
    struct buffer *input = &program.input;
    buffer_consume(input, write_input(buffer_data(input), buffer_size(input)));
    if (program.ends_input && buffer_size(input) == 0)
        close_fd(&program.input_fd);
}

static void queue_input(const char *data, size_t size)
{
    size_t written = buffer_size(&program.input) == 0 ? write_input(data, size) : 0;
    buffer_append(&program.input, data + written, size - written);
}

/* A pipe of one page becomes writable only once the program has read all of it. */
static void offer_peeked_input(const char *data, size_t size)
{
    set_pipe_size(program.input_fd, PEEKED_INPUT_MAX);
    ssize_t written = write(program.input_fd, data, size);
    program.peeked_input_size = (size_t)MAX(written, 0);
}

static void check_peeked_input()
{
    if (program.peeked_input_size == 0)
        return;
    struct pollfd pipe = {program.input_fd, POLLOUT};
    poll(&pipe, 1, 0);
    size_t unread_size = pipe.revents & POLLOUT ? 0 : get_readable_size(program.input_fd);
    program.consumed_input_size +=
        program.peeked_input_size - MIN(unread_size, program.peeked_input_size);
    program.peeked_input_size = pipe.revents ? 0 : unread_size;
    program.is_input_awaited = unread_size == 0;
    if (unread_size == 0)
        set_pipe_size(program.input_fd, EXEC_CHUNK_SIZE);
}

static size_t read_output(int *fd, char *data)
{
    ssize_t size = *fd < 0 ? 0 : read(*fd, data, EXEC_CHUNK_SIZE);
    if (size == 0 || (size < 0 && program.phase == DRAINING))
        close_fd(fd);
    if (size > 0 && program.phase == LINGERING)
        program.lingering_output_size += (size_t)size;
    return (size_t)MAX(size, 0);
}

static bool has_open_output()
{
    return program.output_fds[0] >= 0 || program.output_fds[1] >= 0;
}

static void reap_children()
{
    int wait_status;
    wakeup_fd_clear(program.child_event_fd);
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;)
        if (pid == program.pid && program.phase == RUNNING) {
            program.wait_status = wait_status;
            enter_phase(LINGERING);
        }
}

/* Results are read only after the descendants have been killed, so that they no longer change. */
static void end_descendants()
{
    if (program.phase == LINGERING &&
        (!has_open_output() || program.waited_seconds >= LINGER_SECONDS ||
         program.lingering_output_size >= LINGER_OUTPUT_MAX))
        enter_phase(KILLING);
    /* A child of another user, or one that is stuck in a driver, survives the signal. */
    if (program.phase == KILLING &&
        (kill_children(SIGKILL, nullptr) == 0 || program.waited_seconds >= LINGER_SECONDS))
        enter_phase(DRAINING);
}

/* Returns whether the client has sent its next request, or closed. */
static bool wait_for_event(struct connection *connection, const enum output_mode *output_modes)
{
    if (connection_has_input(connection))
        return true;
    struct pollfd events[3 + OUTPUT_COUNT] = {
        {connection->fd, POLLIN},
        {program.child_event_fd, POLLIN},
        {buffer_size(&program.input) + program.peeked_input_size > 0 ? program.input_fd : -1,
         POLLOUT}};
    bool is_timed = program.phase != RUNNING;
    for (int i = 0; i < OUTPUT_COUNT; i++) {
        bool is_paused = output_modes[i] == OUTPUT_PAUSED && program.output_fds[i] >= 0;
        events[3 + i] = (struct pollfd){is_paused ? -1 : program.output_fds[i], POLLIN};
        is_timed &= !is_paused;
    }
    double start_time = get_monotonic_seconds();
    poll(events, COUNT(events),
         is_timed ? (int)(MAX(LINGER_SECONDS - program.waited_seconds, 0) * 1e3) + 1 : -1);
    if (is_timed)
        program.waited_seconds += get_monotonic_seconds() - start_time;
    return events[0].revents;
}

static int apply_request(struct span payload, struct exchange_request *request)
{
    if (program.phase == NOT_STARTED)
        return fail("the session has not started a program");
    if (payload.size < sizeof *request ||
        payload.size - sizeof *request + buffer_size(&program.input) > 2 * EXEC_CHUNK_SIZE)
        return fail("an exchange request has the invalid size of %zu bytes", payload.size);
    memcpy(request, payload.data, sizeof *request);
    if (request->signal)
        send_signal(request->signal);
    size_t input_size = payload.size - sizeof *request;
    if (request->input_mode == INPUT_PEEKED && input_size > 0)
        offer_peeked_input(payload.data + sizeof *request, input_size);
    else
        queue_input(payload.data + sizeof *request, input_size);
    program.ends_input |= request->input_mode == INPUT_ENDED;
    for (int i = 0; i < OUTPUT_COUNT; i++)
        if (request->output_modes[i] == OUTPUT_CLOSED)
            close_fd(&program.output_fds[i]);
    return 0;
}

int program_exchange(struct connection *connection, struct span payload, struct span *reply)
{
    static struct {
        struct exchange_reply header;
        char data[OUTPUT_COUNT * EXEC_CHUNK_SIZE];
    } message;
    struct exchange_request request;
    struct exchange_reply *header = &message.header;
    if (apply_request(payload, &request) < 0)
        return -1;
    size_t size = 0;
    *header = (struct exchange_reply){};
    do {
        flush_input();
        reap_children();
        for (int i = 0; i < OUTPUT_COUNT; i++)
            if (request.output_modes[i] == OUTPUT_READ)
                size += header->output_sizes[i] =
                    (uint32_t)read_output(&program.output_fds[i], message.data + size);
        end_descendants();
        check_peeked_input();
        header->has_exited = program.phase != RUNNING;
        header->is_finished = program.phase == DRAINING && !has_open_output();
    } while (size == 0 && !header->is_finished && header->has_exited == program.is_exit_reported &&
             !program.is_input_awaited && program.consumed_input_size < EXEC_CHUNK_SIZE / 2 &&
             !wait_for_event(connection, request.output_modes));
    program.is_exit_reported = header->has_exited;
    header->wait_status = (uint16_t)program.wait_status;
    header->consumed_input_size = (uint32_t)program.consumed_input_size;
    program.consumed_input_size = 0;
    program.is_input_awaited = false;
    *reply = (struct span){(const char *)&message, sizeof *header + size};
    return 0;
}
