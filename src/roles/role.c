/* What every child does to start, to answer its supervisor and to end. */
#include "roles/role.h"

#include "base/error.h"
#include "base/log.h"
#include "config/board.h"
#include "os/cpus.h"
#include "os/process.h"
#include "protocol/control/channel.h"

#include <sysexits.h>

static struct {
    const struct role *role;
    struct setup setup;
    struct channel supervisor;
    bool is_ready;
} child;

void role_send(const struct control *message)
{
    channel_send(&child.supervisor, message);
}

void role_send_event(enum control_kind kind)
{
    role_send(&(struct control){kind});
}

void role_report_ready()
{
    if (!child.is_ready)
        role_send_event(CONTROL_READY);
    child.is_ready = true;
}

void role_report_awaiting_peer()
{
    if (!child.is_ready)
        role_send_event(CONTROL_AWAITS_PEER);
}

void role_exit_fatal()
{
    role_send(&(struct control){CONTROL_ERROR, .error = get_error_message()});
    loop_finish(EX_CONFIG);
}

void role_send_heartbeat()
{
    role_send_event(CONTROL_HEARTBEAT);
}

void role_send_throttled_heartbeat()
{
    static const double MIN_INTERVAL_SECONDS = 0.01;
    static double last_sent_time;
    if (get_monotonic_seconds() - last_sent_time < MIN_INTERVAL_SECONDS)
        return;
    last_sent_time = get_monotonic_seconds();
    role_send_heartbeat();
}

bool role_is_orphan()
{
    return !stream_is_open(&child.supervisor.stream);
}

void role_open_log(const char *source, const struct settings *settings)
{
    log_open(source, settings->silent, strcasecmp(settings->log_format, "json") == 0);
}

static void stop_role()
{
    if (child.role->stop)
        child.role->stop();
    else
        loop_finish(EXIT_SUCCESS);
}

static void on_signal(int, bool)
{
    stop_role();
}

static void on_close(struct channel *)
{
    stop_role();
}

static void send_report(int64_t sequence)
{
    json_auto_t *report = child.role->report ? child.role->report() : json_object();
    role_send(&(struct control){CONTROL_REPORT, .report = {sequence, report}});
}

static void on_message(struct channel *, const struct control *message)
{
    if (message->kind == CONTROL_REOPEN_LOG)
        log_open_file_with_stdout(message->log_file);
    if (message->kind == CONTROL_PING)
        role_send_heartbeat();
    else if (message->kind == CONTROL_REPORT_REQUEST)
        send_report(message->report.sequence);
    else if (child.role->on_message)
        child.role->on_message(message);
}

static int confine_to_cpus(const struct settings *settings)
{
    if (!settings->cpus || has_board(settings))
        return 0;
    if (settings->command) /* TVM's pool would pin itself to the host's first cores */
        setenv("TVM_BIND_THREADS", "0", false);
    return bind_to_cpus(settings->cpus);
}

int role_run(const struct role *role, int channel)
{
    static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP, 0};
    child.role = role;
    int listener = -1;
    if (setup_receive(channel, &child.setup, &listener) < 0)
        return EX_UNAVAILABLE;
    role_open_log(child.setup.name, &child.setup.settings);
    /* A stopped child would not see its channel close, and KILL would keep it from cleaning up. */
    set_parent_death_signal(SIGCONT);
    set_open_file_limit(role->has_many_connections ? INT32_MAX : child.setup.open_files);
    loop_open(role->has_many_connections ? EVBACKEND_EPOLL : EVBACKEND_POLL);
    channel_open(&child.supervisor, channel, on_message, on_close);
    if (watch_signals(stop_signals, on_signal, role->on_child_exit) < 0 ||
        confine_to_cpus(&child.setup.settings) < 0 || role->start(&child.setup, listener) < 0)
        role_exit_fatal();
    int status = loop_run();
    set_parent_death_signal(0); /* a CONT would hang a leak checker, which stops the process */
    return status;
}
