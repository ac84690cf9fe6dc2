/* Maintains the link to the board, logs in again when it is lost, and handles agent messages. */
#include "board/host/remote_slot.h"

#include "base/error.h"
#include "base/log.h"
#include "base/log_queue.h"
#include "base/text.h"
#include "board/host/agent_builder.h"
#include "board/host/login.h"
#include "board/host/runtime_bundle.h"
#include "board/host/session_relay.h"
#include "board/link/link.h"
#include "board/link/tunnel.h"

constexpr double RETRY_SECONDS_MIN = 0.1;
constexpr double RETRY_SECONDS_MAX = 2;
constexpr double REFUSED_RETRY_SECONDS = 30;
/* For the login command to exit by itself. A stop must finish within --join-timeout, 0.1 s. */
constexpr double LOST_GRACE_SECONDS = 0.5;
constexpr double STOP_GRACE_SECONDS = 0.05;

static struct {
    const struct settings *settings;
    const struct slot_handlers *handlers;
    ev_timer retry_timer;
    double retry_seconds;
    struct bundle_paths bundle_paths;
    struct log_queue output;
    char *runtime, *error;
    bool is_free, has_been_free, is_closing;
    bool has_partial_output_line;
} board;

static bool is_slot_free()
{
    return board.is_free;
}

static const char *get_slot_error()
{
    return board.error;
}

static void end_session(struct session_record record)
{
    if (session_relay_end(&record))
        board.handlers->on_session_end(&record);
}

static void serve_client(int client_fd, const struct session_params *params)
{
    board.is_free = false;
    session_relay_begin(client_fd, params, board.settings);
    if (!link_is_open()) /* a proxy's client can arrive just after the link was lost */
        end_session((struct session_record){.outcome = OUTCOME_VANISHED,
                                            .text = "the board cannot be reached"});
}

static void report_start_phase(const char *phase)
{
    if (!board.has_been_free)
        board.handlers->on_start_phase(phase);
}

static void on_file_end(bool)
{
    close(tunnel_close(nullptr));
    link_send_message(&(struct link_message){LINK_END_OF_DATA});
}

static int send_runtime_file(int bundle_index, int file_index)
{
    static const struct tunnel_options options = {.on_end = on_file_end};
    if (board.is_free || session_relay_is_active() || tunnel_is_open())
        return fail("the agent requested a file while the data channel was in use");
    int fd = runtime_bundle_open_file(&board.bundle_paths, bundle_index, file_index);
    if (fd < 0)
        return -1;
    report_start_phase("the runtime is still being copied to the board");
    tunnel_open(fd, &options);
    return 0;
}

static int mark_slot_free(const char *runtime)
{
    if (tunnel_is_open() || session_relay_is_active())
        return fail("the agent offered its slot while the data channel was in use");
    if (board.error)
        log_warning("the board is back");
    report_start_phase("");
    link_extend_timeout(false);
    free(board.error);
    free(board.runtime);
    board.error = nullptr;
    board.runtime = escape_text(runtime);
    board.is_free = board.has_been_free = true;
    board.retry_seconds = RETRY_SECONDS_MIN;
    board.handlers->on_change();
    return 0;
}

static int on_message(const struct link_message *message)
{
    switch (message->kind) {
    case LINK_FETCH_FILE:
        return send_runtime_file(message->file.bundle_index, message->file.file_index);
    case LINK_SLOT_FREE:
        return mark_slot_free(message->text);
    case LINK_RELEASE_CLIENT:
        session_relay_release_client(message->text);
        link_extend_timeout(true); /* the agent now removes the session's files */
        return 0;
    case LINK_SESSION_ENDED:
        end_session(message->record);
        board.handlers->on_change();
        return 0;
    case LINK_LOG:
        log_line(message->log.priority, nullptr, "%s", message->log.text);
        return 0;
    case LINK_FATAL_ERROR:
        return fail("%s", message->text);
    default:
        return fail("the agent sent message kind %d, which only the host may send", message->kind);
    }
}

static void on_data(enum link_channel channel, const char *data, size_t size)
{
    if (channel == LINK_DATA) {
        session_relay_receive(data, size);
        return;
    }
    board.has_partial_output_line = data[size - 1] != '\n';
    log_queue_append(&board.output, data, size);
}

static void on_output_written(struct log_queue *, size_t size)
{
    link_acknowledge(LINK_OUTPUT, size);
}

static void end_output_line()
{
    if (board.has_partial_output_line)
        on_data(LINK_OUTPUT, "\n", 1);
}

/* The error message is the cause. */
static void mark_unreachable()
{
    board.is_free = false;
    if (board.has_been_free && is_new_error(&board.error))
        log_warning("%s; trying again", get_error_message());
    if (board.has_been_free)
        board.handlers->on_unreachable();
    board.handlers->on_change();
}

static void on_link_lost()
{
    AUTO_FREE char *cause = copy_string(get_error_message());
    AUTO_FREE char *text = format_string("the board was lost: %s", cause);
    login_end(get_error_code() == ERROR_CONNECTION_CLOSED ? nullptr : cause, LOST_GRACE_SECONDS);
    board.is_free = false;
    end_output_line();
    end_session((struct session_record){.outcome = OUTCOME_VANISHED, .text = text});
    set_error("%s", text);
    mark_unreachable();
}

static void on_agent_start(int input_fd, int output_fd)
{
    static const struct link_handlers handlers = {on_data, on_message, tunnel_resume, on_link_lost};
    struct buffer config = {};
    report_start_phase("the agent on the board has not started a worker");
    int status = runtime_bundle_encode_config(board.settings, &board.bundle_paths, &config);
    link_open(input_fd, output_fd, buffer_data(&config), buffer_size(&config), &handlers);
    link_extend_timeout(true); /* the agent stores and loads runtimes before it is free */
    buffer_clear(&config);
    if (status == 0)
        return;
    login_end(get_error_message(), LOST_GRACE_SECONDS);
    link_close();
}

/* The error message is the cause. */
static void handle_login_failure(double retry_seconds)
{
    AUTO_FREE char *cause = format_string("cannot use the board: %s", get_error_message());
    if (link_is_open()) {
        link_close();
        on_link_lost();
    }
    set_error("%s", cause);
    if (board.is_closing) {
        loop_finish(EXIT_SUCCESS);
    } else if (!board.has_been_free) {
        board.handlers->on_fatal_error();
    } else {
        timer_arm(&board.retry_timer, retry_seconds);
        board.retry_seconds = MIN(2 * board.retry_seconds, RETRY_SECONDS_MAX);
        mark_unreachable();
    }
}

static void on_build_progress(const char *phase)
{
    report_start_phase(phase);
    board.handlers->on_start_delay();
}

static void on_build_end(int status)
{
    if (status < 0)
        handle_login_failure(REFUSED_RETRY_SECONDS);
    else
        timer_arm(&board.retry_timer, 0);
}

static void on_login_end(bool was_refused, const char *missing_agent)
{
    static const struct agent_builder_handlers handlers = {on_build_progress, on_build_end};
    if (missing_agent && !board.is_closing)
        agent_builder_start(missing_agent, &handlers);
    else
        handle_login_failure(was_refused ? REFUSED_RETRY_SECONDS : board.retry_seconds);
}

static void on_retry_timer(struct ev_loop *, ev_timer *, int)
{
    static const struct login_handlers handlers = {report_start_phase, on_agent_start,
                                                   on_login_end};
    login_start(board.settings, &handlers);
}

static int open_slot(const struct settings *settings, const struct slot_handlers *handlers)
{
    board.settings = settings;
    board.handlers = handlers;
    board.output.on_written = on_output_written;
    if (runtime_bundle_check(settings) < 0)
        return -1;
    ev_init(&board.retry_timer, on_retry_timer);
    ev_invoke(event_loop, &board.retry_timer, EV_TIMER);
    return 0;
}

static void describe_slot(json_t *report)
{
    json_object_set_new(report, "runtime", json_from_string(board.runtime));
    session_relay_describe(report);
}

static void handle_child_exit(pid_t pid, int wait_status)
{
    agent_builder_handle_exit(pid, wait_status);
    login_handle_exit(pid, wait_status);
}

/* Closing the link makes the agent end its session and exit. */
static void close_slot()
{
    board.is_closing = true;
    board.is_free = false;
    end_output_line();
    end_session(
        (struct session_record){.outcome = OUTCOME_STOPPED, .text = "the server is stopping"});
    link_close();
    ev_timer_stop(event_loop, &board.retry_timer);
    agent_builder_stop();
    login_end("the server is stopping", STOP_GRACE_SECONDS);
    if (!login_is_running())
        loop_finish(EXIT_SUCCESS);
}

const struct slot remote_slot = {
    .open = open_slot,
    .is_free = is_slot_free,
    .has_session = session_relay_is_active,
    .get_error = get_slot_error,
    .serve_client = serve_client,
    .abort_session = session_relay_abort,
    .describe = describe_slot,
    .handle_exit = handle_child_exit,
    .close = close_slot,
};
