/* Handles the host's messages, and gives the slot one end of a socket pair for each client. */
#include "board/agent/serve.h"

#include "base/error.h"
#include "base/log.h"
#include "board/agent/output.h"
#include "board/agent/store.h"
#include "board/link/link.h"
#include "board/link/tunnel.h"
#include "config/raw_settings.h"
#include "os/cpus.h"
#include "os/hangup.h"
#include "os/signals.h"
#include "slot/local_slot.h"

#include <fcntl.h>

/* A slow link would need seconds for a socket buffer of replies, and an abort must not wait. */
constexpr double DRAIN_SECONDS = 0.15;
/* A shorter session cannot have written files that take seconds to remove. */
constexpr double LONG_SESSION_SECONDS = 0.5;

static struct {
    struct agent_config *config;
    struct settings settings;
    size_t bundle_index, file_index; /* of the file being fetched */
    bool has_slot, has_offered_slot;
    bool may_discard_replies; /* the session was aborted, or its client has closed */
    double session_start_time;
    ev_timer drain_timer;
} agent;

static void stop_agent()
{
    link_close();
    if (agent.has_slot)
        local_slot.close();
    else
        loop_finish(EXIT_SUCCESS);
}

static void report_fatal_error()
{
    link_send_message(&(struct link_message){LINK_FATAL_ERROR, .text = get_error_message()});
    stop_agent();
}

static void on_slot_change()
{
    if (!local_slot.is_free() || agent.has_offered_slot)
        return;
    AUTO_FREE char *runtime = local_slot_get_runtime_name();
    link_send_message(&(struct link_message){LINK_SLOT_FREE, .text = runtime});
    link_flush(); /* so that the message is in transit while the next worker starts */
    agent.has_offered_slot = true;
}

static void on_session_end(const struct session_record *record)
{
    link_send_message(&(struct link_message){LINK_SESSION_ENDED, .record = *record});
}

static void close_tunnel()
{
    ev_timer_stop(event_loop, &agent.drain_timer);
    close(tunnel_close(nullptr));
    link_release_messages();
}

static void on_replies_end(bool)
{
    if (ev_is_active(&agent.drain_timer))
        close_tunnel();
}

static void on_drain_timeout(struct ev_loop *, ev_timer *, int)
{
    if (!agent.may_discard_replies)
        tunnel_drain(SIZE_MAX);
    close_tunnel();
}

/* The socket pair may still hold replies, which must precede the messages that end the session. */
static void on_client_release(enum session_outcome outcome, const char *text)
{
    if (!tunnel_is_open())
        return;
    agent.may_discard_replies |= outcome == OUTCOME_TIMEOUT;
    link_hold_messages();
    link_send_message(&(struct link_message){LINK_RELEASE_CLIENT, .text = text});
    if (tunnel_drain(link_get_capacity(LINK_DATA)))
        close_tunnel();
    else
        timer_arm(&agent.drain_timer, DRAIN_SECONDS);
    /* Clean-up may block. Otherwise, the message shares one write with the next two. */
    if (text || get_monotonic_seconds() - agent.session_start_time > LONG_SESSION_SECONDS)
        link_flush();
}

static int open_slot()
{
    static const struct slot_handlers handlers = {
        .on_change = on_slot_change,
        .on_session_end = on_session_end,
        .on_fatal_error = report_fatal_error,
        .on_client_release = on_client_release,
        .on_output = output_send,
    };
    settings_load(&agent.settings, &agent.config->settings);
    if ((agent.settings.cpus && bind_to_cpus(agent.settings.cpus) < 0) || hangups_open() < 0 ||
        local_slot.open(&agent.settings, &handlers) < 0)
        return -1;
    agent.has_slot = true;
    return 0;
}

/* Requests the next missing runtime file, or opens the slot if none is missing. */
static int fetch_next_file()
{
    struct raw_settings *settings = &agent.config->settings;
    for (; agent.bundle_index < agent.config->bundle_count; agent.bundle_index++) {
        const struct bundle *bundle = &agent.config->bundles[agent.bundle_index];
        AUTO_FREE char *directory = agent.file_index == 0 ? store_find_bundle(bundle) : nullptr;
        if (!directory) {
            link_send_message(&(struct link_message){
                LINK_FETCH_FILE, .file = {(int)agent.bundle_index, (int)agent.file_index}});
            return store_begin_file(bundle, agent.file_index);
        }
        AUTO_FREE char *runtimes =
            format_string("%s\n%s", raw_settings_get(settings, "runtime"), directory);
        raw_settings_set(settings, "runtime", runtimes);
    }
    return open_slot();
}

static int end_file()
{
    const struct bundle *bundle = &agent.config->bundles[agent.bundle_index];
    if (store_end_file(bundle, agent.file_index) < 0)
        return -1;
    agent.file_index = (agent.file_index + 1) % bundle->file_count;
    return fetch_next_file();
}

static void on_data(enum link_channel, const char *data, size_t size)
{
    tunnel_write(data, size);
    if (!agent.has_slot && store_write_file(data, size) < 0)
        report_fatal_error();
}

static void on_writable()
{
    tunnel_resume();
    if (output_flush())
        local_slot_resume_output();
}

static int begin_session(const struct session_params *params)
{
    static const struct tunnel_options options = {.on_end = on_replies_end};
    int pair[2];
    if (!agent.has_offered_slot)
        return fail("the host began session %s while the slot was not free", params->id);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
        return fail("the agent cannot create a socket pair: %m");
    agent.has_offered_slot = agent.may_discard_replies = false;
    agent.session_start_time = get_monotonic_seconds();
    tunnel_open(pair[0], &options);
    local_slot.serve_client(pair[1], params);
    return local_slot.has_session()
               ? 0
               : fail("the agent cannot start a worker: %s", get_error_message());
}

static int handle_message(const struct link_message *message)
{
    switch (message->kind) {
    case LINK_BEGIN_SESSION:
        return begin_session(&message->params);
    case LINK_ABORT_SESSION:
        agent.may_discard_replies = true;
        local_slot.abort_session(message->abort.outcome, message->abort.text);
        return 0;
    case LINK_END_OF_DATA:
        if (!agent.has_slot)
            return end_file();
        agent.may_discard_replies = true;
        tunnel_end_output();
        return 0;
    default:
        return fail("the host sent message kind %d, which only the agent may send", message->kind);
    }
}

static int on_message(const struct link_message *message)
{
    if (handle_message(message) < 0)
        report_fatal_error();
    return 0;
}

static void on_stop_signal(int, bool)
{
    stop_agent();
}

int agent_serve(struct agent_config *config)
{
    static const struct link_handlers handlers = {on_data, on_message, on_writable, stop_agent};
    static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP, 0};
    agent.config = config;
    ev_init(&agent.drain_timer, on_drain_timeout);
    loop_open(EVBACKEND_POLL);
    /* Move the link off standard output, to which a library may print as it loads. */
    int input_fd = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    int output_fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    dup2(STDERR_FILENO, STDIN_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    link_open(input_fd, output_fd, nullptr, 0, &handlers);
    log_redirect(output_send_log_line);
    if (watch_signals(stop_signals, on_stop_signal, local_slot.handle_exit) < 0 ||
        fetch_next_file() < 0)
        report_fatal_error();
    return loop_run();
}
