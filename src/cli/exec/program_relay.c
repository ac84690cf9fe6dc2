/* Keeps an exchange pending, and sends another whenever there is input, a signal or free space. */
#include "cli/exec/program_relay.h"

#include "base/error.h"
#include "base/log.h"
#include "cli/exec/stream_thread.h"
#include "os/peek.h"
#include "os/thread.h"

#include <errno.h>
#include <math.h>
#include <sys/stat.h>

/* Each exchange may return a chunk of each output, so this bounds the memory. */
enum { PENDING_EXCHANGES_MAX = 8 };
/* While only this process's own output is left, an exchange this often keeps the session active. */
constexpr double KEEP_ALIVE_SECONDS = 0.25;
/* Once a signal has ended the program, output that nobody reads is dropped after this long. */
constexpr double STALLED_OUTPUT_SECONDS = 1;

struct output {
    struct stream_thread thread;
    struct buffer writing, pending;
    bool is_closed;
};

static struct {
    struct exec_client *client;
    const struct program_options *options;
    struct program_result *result;
    int wakeup_fd;

    struct stream_thread input_thread;
    struct {
        struct exchange_request header;
        char data[EXEC_CHUNK_SIZE];
    } input_message;
    enum input_mode input_mode;
    bool is_reading_input;
    size_t unconsumed_input_size;

    struct output outputs[OUTPUT_COUNT];
    double output_time; /* when a write last began */

    struct exchange_request last_request;
    double request_time, run_deadline;
    bool is_signal_unanswered, has_exited, is_finished;
} relay;

static enum output_mode get_output_mode(const struct output *output)
{
    return output->is_closed                   ? OUTPUT_CLOSED
           : buffer_size(&output->pending) > 0 ? OUTPUT_PAUSED
                                               : OUTPUT_READ;
}

static struct exchange_request create_request(int signal)
{
    return (struct exchange_request){
        (uint8_t)signal,
        relay.input_mode,
        {get_output_mode(&relay.outputs[0]), get_output_mode(&relay.outputs[1])}};
}

static int send_request(const struct exchange_request *request, size_t input_size)
{
    relay.last_request = *request;
    relay.last_request.signal = 0;
    relay.request_time = get_monotonic_seconds();
    return exec_client_send(relay.client, EXEC_EXCHANGE,
                            (struct span){(const char *)request, sizeof *request + input_size});
}

/* A payload this small is copied. */
static int send_control_request(int signal)
{
    struct exchange_request request = create_request(signal);
    return send_request(&request, 0);
}

static void report_stream_error(const char *action, int error)
{
    log_error("cannot %s: %s", action, strerror(error));
    relay.result->has_stream_error = true;
}

static int advance_input()
{
    struct stream_thread *thread = &relay.input_thread;
    if (thread->is_busy || relay.has_exited ||
        relay.client->pending_call_count >= PENDING_EXCHANGES_MAX)
        return 0;
    if (relay.is_reading_input) {
        /* nohup leaves a descriptor that is not open for reading. */
        if (thread->error && thread->error != EBADF)
            report_stream_error("read standard input", thread->error);
        relay.is_reading_input = false;
        if (thread->size == 0)
            relay.input_mode = INPUT_ENDED;
        relay.unconsumed_input_size += thread->size;
        relay.input_message.header = create_request(0);
        if (send_request(&relay.input_message.header, thread->size) < 0)
            return -1;
    }
    thread->peeks = relay.input_mode == INPUT_PEEKED;
    if (relay.input_mode == INPUT_ENDED || exec_client_is_sending(relay.client) ||
        relay.unconsumed_input_size > (thread->peeks ? 0 : EXEC_CHUNK_SIZE))
        return 0;
    relay.is_reading_input = true;
    return stream_thread_submit(thread, relay.input_message.data,
                                thread->peeks ? PEEKED_INPUT_MAX : EXEC_CHUNK_SIZE);
}

static void record_consumed_input(size_t size)
{
    relay.unconsumed_input_size -= size;
    if (relay.input_mode != INPUT_PEEKED || size == 0)
        return;
    /* Another process may have taken the bytes meanwhile, and this read must not block. */
    char discarded[PEEKED_INPUT_MAX];
    if (poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, 0) == 1 &&
        read(STDIN_FILENO, discarded, size) < 0)
        report_stream_error("read standard input", errno);
    if (relay.unconsumed_input_size == 0)
        relay.input_mode = INPUT_STREAMED;
}

static bool is_output_stalled()
{
    double since = MAX(relay.output_time, relay.client->forwarding_time);
    return relay.client->forwarded.number && relay.has_exited &&
           get_monotonic_seconds() - since > STALLED_OUTPUT_SECONDS;
}

static int advance_output(struct output *output)
{
    if (output->thread.is_busy || output->is_closed) {
        output->is_closed |= is_output_stalled();
        return 0;
    }
    int error = output->thread.error;
    if (error && error != EPIPE)
        report_stream_error(
            output == relay.outputs ? "write standard output" : "write standard error", error);
    output->is_closed = error;
    /* The two buffers keep their memory, because new pages would cost more than the copying. */
    output->writing.end = 0;
    if (output->is_closed || buffer_size(&output->pending) == 0)
        return 0;
    struct buffer written = output->writing;
    output->writing = output->pending;
    output->pending = written;
    relay.output_time = get_monotonic_seconds();
    return stream_thread_submit(&output->thread, buffer_data(&output->writing),
                                buffer_size(&output->writing));
}

static int advance_outputs()
{
    return advance_output(&relay.outputs[0]) < 0 ? -1 : advance_output(&relay.outputs[1]);
}

/* Valid after advance_outputs(). */
static bool has_unwritten_output()
{
    for (const struct output *output = relay.outputs; output < relay.outputs + OUTPUT_COUNT;
         output++)
        if (!output->is_closed && buffer_size(&output->writing) > 0)
            return true;
    return false;
}

static int handle_reply(struct span payload)
{
    struct exchange_reply reply = {};
    memcpy(&reply, payload.data, MIN(payload.size, sizeof reply));
    if ((uint64_t)sizeof reply + reply.output_sizes[0] + reply.output_sizes[1] != payload.size)
        return fail("the server's exchange reply has the invalid size of %zu bytes", payload.size);
    const char *data = payload.data + sizeof reply;
    for (int i = 0; i < OUTPUT_COUNT; data += reply.output_sizes[i++])
        if (!relay.outputs[i].is_closed)
            buffer_append(&relay.outputs[i].pending, data, reply.output_sizes[i]);
    record_consumed_input(MIN(reply.consumed_input_size, relay.unconsumed_input_size));
    relay.result->wait_status = reply.wait_status;
    relay.has_exited = reply.has_exited;
    relay.is_finished = reply.is_finished;
    relay.is_signal_unanswered = false;
    return 0;
}

static int receive_replies()
{
    struct span reply;
    int status;
    /* Only the reply that starts the program is empty. */
    while ((status = exec_client_receive(relay.client, &reply)) > 0)
        if (reply.size > 0 && handle_reply(reply) < 0)
            return -1;
    return status;
}

/* A signal that the program cannot receive, or that follows an unanswered one, ends this process.
 */
static int forward_signal(struct signal_event signal)
{
    struct exec_client *client = relay.client;
    if (relay.has_exited ||
        (relay.is_signal_unanswered && signal.number == client->forwarded.number))
        return exec_client_check_signal(client, signal);
    client->forwarded = signal;
    client->forwarding_time = get_monotonic_seconds();
    relay.is_signal_unanswered = true;
    return send_control_request(signal.number);
}

static int enforce_timeout()
{
    double time = get_monotonic_seconds();
    if (relay.has_exited || time < relay.run_deadline)
        return 0;
    bool is_grace_over = relay.result->has_timed_out;
    relay.result->has_timed_out = true;
    relay.run_deadline = is_grace_over ? INFINITY : time + relay.options->grace_period;
    return send_control_request(is_grace_over ? SIGKILL : SIGTERM);
}

static bool needs_request()
{
    size_t pending_count = relay.client->pending_call_count;
    struct exchange_request request = create_request(0);
    if (relay.is_finished)
        return pending_count == 0 && has_unwritten_output() &&
               get_monotonic_seconds() - relay.request_time >= KEEP_ALIVE_SECONDS;
    return pending_count == 0 || (pending_count < PENDING_EXCHANGES_MAX &&
                                  memcmp(&request, &relay.last_request, sizeof request) != 0);
}

static int wait_for_event(struct signal_event *signal)
{
    double seconds =
        relay.has_exited ? KEEP_ALIVE_SECONDS : relay.run_deadline - get_monotonic_seconds();
    int status = exec_client_poll(relay.client, relay.wakeup_fd,
                                  (int)MIN(MAX(seconds, 0) * 1e3 + 1, INT_MAX), signal);
    wakeup_fd_clear(relay.wakeup_fd);
    return status;
}

static int exchange_until_finished()
{
    for (struct signal_event signal = {};;) {
        if (receive_replies() < 0 || (signal.number && forward_signal(signal) < 0) ||
            advance_outputs() < 0 || advance_input() < 0 || enforce_timeout() < 0 ||
            (needs_request() && send_control_request(0) < 0))
            return -1;
        if (relay.is_finished && relay.client->pending_call_count == 0 && !has_unwritten_output())
            return 0;
        if (wait_for_event(&signal) < 0)
            return -1;
    }
}

/* The output that preceded the failure of a session may explain it. */
static void flush_outputs()
{
    struct signal_event signal;
    transport_close(&relay.client->session.transport);
    relay.has_exited = true;
    while (!relay.client->fatal_signal && advance_outputs() == 0 && has_unwritten_output())
        if (wait_for_event(&signal) == 0)
            exec_client_check_signal(relay.client, signal);
}

static bool is_same_file(int first_fd, int second_fd)
{
    struct stat first, second;
    return fstat(first_fd, &first) == 0 && fstat(second_fd, &second) == 0 &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

int relay_program(struct exec_client *client, const struct program_options *options,
                  struct program_result *result)
{
    if ((relay.wakeup_fd = wakeup_fd_open()) < 0)
        return fail("cannot create an event descriptor: %m");
    relay.client = client;
    relay.options = options;
    relay.result = result;
    relay.run_deadline =
        options->timeout > 0 ? get_monotonic_seconds() + options->timeout : INFINITY;
    relay.input_mode = can_peek(STDIN_FILENO) ? INPUT_PEEKED : INPUT_STREAMED;
    relay.input_thread = (struct stream_thread){STDIN_FILENO, relay.wakeup_fd};
    for (int i = 0; i < OUTPUT_COUNT; i++)
        relay.outputs[i].thread = (struct stream_thread){STDOUT_FILENO + i, relay.wakeup_fd};
    enum exec_operation start =
        is_same_file(STDOUT_FILENO, STDERR_FILENO) ? EXEC_START_MERGED : EXEC_START_PROGRAM;
    if (exec_client_send_list(client, start, options->arguments) == 0 &&
        send_control_request(0) == 0 && exchange_until_finished() == 0)
        return 0;
    flush_outputs();
    return -1;
}
