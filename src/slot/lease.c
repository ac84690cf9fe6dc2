/* Times a session, watches its client, and cleans up after it. */
#include "slot/lease.h"

#include "base/error.h"
#include "base/loop.h"
#include "base/text.h"
#include "os/hangup.h"
#include "os/workdir.h"
#include "slot/abort_notice.h"
#include "slot/read_ahead.h"
#include "slot/retention.h"

/* For a worker to finish the requests of a client that has closed, or a reply that it has begun. */
constexpr double GRACE_SECONDS = 0.5;
/* A killed worker can take long to free its memory or leave a driver. Its client need not wait. */
constexpr double EXIT_WAIT_SECONDS = 0.25;

static const struct slot_context *context;

static struct {
    struct hangup hangup;
    ev_timer expiry, idle, grace, exit_wait;
} watchers;

static struct lease {
    bool is_active;
    int client_fd;
    struct session_params params;
    struct workdir directory;
    double start_time;
    enum session_outcome outcome; /* OUTCOME_UNKNOWN until it is decided */
    char *text;
    /* Once set, the worker may still set `replying`, but it will write no more. */
    bool is_between_replies;
} lease;

bool lease_is_active()
{
    return lease.is_active;
}

/* The first outcome wins. */
static void set_outcome(enum session_outcome outcome, const char *text)
{
    if (lease.outcome != OUTCOME_UNKNOWN)
        return;
    lease.outcome = outcome;
    lease.text = text ? copy_string(text) : nullptr;
    ev_timer_stop(event_loop, &watchers.expiry);
    ev_timer_stop(event_loop, &watchers.idle);
}

/* Disconnects the client of a dead or killed worker, and sends it the error if possible. */
static void release_client()
{
    const struct shared_state *shared = context->shared;
    ev_timer_stop(event_loop, &watchers.grace);
    ev_timer_stop(event_loop, &watchers.exit_wait);
    if (lease.client_fd < 0)
        return;
    hangup_unwatch(lease.client_fd);
    read_ahead_stop();
    enum dialect reported = (enum dialect)shared->dialect;
    enum dialect dialect =
        reported == DIALECT_LEGACY || reported == DIALECT_FFI ? reported : DIALECT_UNKNOWN;
    bool can_send_error =
        lease.text && (lease.is_between_replies || !shared->replying) &&
        (dialect != DIALECT_UNKNOWN || !(shared->in_request || shared->read_ahead));
    if (can_send_error && !context->handlers->on_client_release)
        abort_notice_send(take_fd(&lease.client_fd), nullptr, dialect, lease.text, lease.params.id);
    else
        shutdown(lease.client_fd, SHUT_RDWR); /* the worker's descendants may hold it open */
    if (context->handlers->on_client_release)
        context->handlers->on_client_release(lease.outcome, lease.text);
    close_fd(&lease.client_fd);
}

static void on_exit_wait_end(struct ev_loop *, ev_timer *, int)
{
    release_client();
}

static void kill_worker()
{
    context->kill_worker();
    if (!ev_is_active(&watchers.exit_wait))
        timer_arm(&watchers.exit_wait, EXIT_WAIT_SECONDS);
}

static void start_grace_period()
{
    if (!ev_is_active(&watchers.grace))
        timer_arm(&watchers.grace, GRACE_SECONDS);
}

void lease_abort(enum session_outcome outcome, const char *text)
{
    if (!lease.is_active || lease.client_fd < 0)
        return;
    set_outcome(outcome, text);
    context->shared->expired = true;
    lease.is_between_replies |= !context->shared->replying;
    if (lease.is_between_replies)
        kill_worker();
    else
        start_grace_period();
}

static void on_grace_end(struct ev_loop *, ev_timer *, int)
{
    set_outcome(OUTCOME_DISCONNECTED, nullptr);
    kill_worker();
}

static void on_hangup(struct hangup *)
{
    start_grace_period();
}

static void on_expiry(struct ev_loop *, ev_timer *, int)
{
    AUTO_FREE char *text = session_format_timeout_error(&lease.params, context->settings);
    lease_abort(OUTCOME_TIMEOUT, text);
}

static double get_idle_seconds()
{
    double waiting_since = (double)context->shared->waiting_since_ms / 1e3;
    return waiting_since >= lease.start_time - 1 ? MAX(get_monotonic_seconds() - waiting_since, 0)
                                                 : 0;
}

static void on_idle_timer(struct ev_loop *, ev_timer *timer, int)
{
    double remaining =
        session_get_idle_timeout(&lease.params, context->settings) - get_idle_seconds();
    AUTO_FREE char *text = session_format_idle_error(&lease.params, context->settings);
    if (remaining > 0)
        timer_arm(timer, remaining);
    else
        lease_abort(OUTCOME_IDLE, text);
}

void lease_init(const struct slot_context *slot_context)
{
    context = slot_context;
    ev_init(&watchers.expiry, on_expiry);
    ev_init(&watchers.idle, on_idle_timer);
    ev_init(&watchers.grace, on_grace_end);
    ev_init(&watchers.exit_wait, on_exit_wait_end);
}

static void on_read_ahead_failure()
{
    lease_abort(OUTCOME_PROTOCOL_ERROR, get_error_message());
}

static int pass_client_to_worker(int worker_channel)
{
    const struct settings *settings = context->settings;
    if ((settings->keep
             ? retention_create_directory(settings->keep, lease.params.id, &lease.directory)
             : workdir_create(settings->work_dir, &lease.directory)) < 0)
        return -1;
    struct worker_options options = context->worker_options;
    options.id = lease.params.id;
    options.work_directory = lease.directory.path;
    if (worker_serve(worker_channel, &options, lease.client_fd) < 0)
        return fail("the worker is gone: %s", get_error_message());
    return hangup_watch(&watchers.hangup, lease.client_fd, on_hangup);
}

void lease_begin(int client_fd, const struct session_params *params, int worker_channel)
{
    lease = (struct lease){.is_active = true,
                           .client_fd = client_fd,
                           .params = *params,
                           .start_time = get_monotonic_seconds()};
    if (pass_client_to_worker(worker_channel) < 0) {
        lease_abort(OUTCOME_FAILED, get_error_message());
        return;
    }
    read_ahead_start(client_fd, context->shared, context->shared_fd, on_read_ahead_failure);
    double timeout = session_get_timeout(params, context->settings);
    double idle_timeout = session_get_idle_timeout(params, context->settings);
    if (timeout > 0)
        timer_arm(&watchers.expiry, timeout);
    if (idle_timeout > 0)
        timer_arm(&watchers.idle, idle_timeout);
}

/* Uploaded code may have overwritten the terminating NUL. */
#define COPY_SHARED_TEXT(member)                                                                   \
    check_allocation(strndup(context->shared->member, sizeof context->shared->member))

static char *format_crash_report(const char *exit_description, const char *last_output)
{
    AUTO_FREE char *running = COPY_SHARED_TEXT(running), *backtrace = COPY_SHARED_TEXT(crash);
    AUTO_FREE char *function = escape_text(running);
    AUTO_FREE char *frames = escape_lines(backtrace, "  ");
    AUTO_FREE char *output = escape_lines(last_output, "  ");
    bool is_retained = context->settings->keep && lease.directory.path;
    AUTO_FREE char *directory = escape_text(is_retained ? lease.directory.path : "");
    return format_string("the session's worker process %s%s%s%s%s%s%s%s%s", exit_description,
                         *function ? " while it ran " : "", function, *frames ? "\n" : "", frames,
                         *output ? "\nits last output:\n" : "", output,
                         is_retained ? "\nits files are kept in " : "", directory);
}

void lease_handle_worker_exit(const char *exit_description, const char *last_output)
{
    int end = context->shared->end;
    AUTO_FREE char *reason = COPY_SHARED_TEXT(reason);
    if (end == END_COMPLETED) {
        set_outcome(OUTCOME_COMPLETED, nullptr);
    } else if (end == END_DISCONNECTED || end == END_NEXT_SERVER_GONE) {
        set_outcome(OUTCOME_DISCONNECTED, end == END_DISCONNECTED ? nullptr : reason);
    } else if (end == END_PROTOCOL_ERROR) {
        set_outcome(OUTCOME_PROTOCOL_ERROR, reason);
    } else {
        AUTO_FREE char *report = format_crash_report(exit_description, last_output);
        set_outcome(OUTCOME_CRASHED, report);
    }
    release_client();
}

static void remove_or_retain_files()
{
    const struct settings *settings = context->settings;
    if (context->shared->has_temporary_upload && context->worker_options.data_directory)
        workdir_sweep(context->worker_options.data_directory);
    if (!settings->keep || !lease.directory.path ||
        !(settings->keep_all || lease.outcome == OUTCOME_CRASHED)) {
        workdir_remove(&lease.directory);
        return;
    }
    AUTO_FREE char *report = format_string("session %s from %s: %s%s%s", lease.params.id,
                                           lease.params.peer.text, outcome_get_name(lease.outcome),
                                           lease.text ? ": " : "", lease.text ? lease.text : "");
    retention_close_directory(settings->keep, &lease.directory, report);
}

void lease_end()
{
    const struct shared_state *shared = context->shared;
    AUTO_FREE char *text = lease.text, *last_error = COPY_SHARED_TEXT(last_error);
    /* A failed call among successful ones is no fault of the device. */
    bool reports_error = *last_error && (!shared->has_run || shared->failed_loads);
    remove_or_retain_files();
    struct session_record record = {
        .params = lease.params,
        .outcome = lease.outcome,
        .text = text,
        .seconds = get_monotonic_seconds() - lease.start_time,
        .load_count = shared->loads,
        .failed_load_count = shared->failed_loads,
        .last_error = reports_error ? last_error : nullptr,
        .has_only_failed_calls = shared->has_failed_to_run && !shared->has_run,
    };
    lease = (struct lease){};
    context->handlers->on_session_end(&record);
}

void lease_describe(json_t *report)
{
    if (lease.is_active)
        session_describe(report, &lease.params, get_monotonic_seconds() - lease.start_time,
                         get_idle_seconds());
}
