/* Records session outcomes, and feeds them to the health policy. */
#include "roles/tracker/sessions.h"

#include "base/log.h"

enum {
    LOSS_LINES_PER_SECOND = 20,
    UNUSED_POLL_COUNT = 3, /* Python and C++ servers make a new offer after four polls */
};

/* A phone, and a server behind a proxy, reconnect after each session, which is no loss. */
constexpr double LOSS_LOG_DELAY_SECONDS = 1;

/* TVM's proxy has one connection for many servers, so its messages imply no outcome. */
static bool is_upstream_proxy(const struct peer *peer)
{
    return peer->record.key && skip_prefix(peer->record.key, "server:proxy[");
}

static void append_recent_session(struct device *device, enum session_outcome outcome,
                                  double seconds)
{
    if (!device->recent_sessions)
        device->recent_sessions =
            check_allocation(calloc(RECENT_SESSION_COUNT, sizeof(struct recent_session)));
    device->recent_sessions[device->session_count++ % RECENT_SESSION_COUNT] =
        (struct recent_session){outcome, (float)MIN(MAX(seconds, 0), 1e9), get_monotonic_seconds()};
}

static enum session_result classify_session(const struct session_end *end)
{
    if (end->outcome == OUTCOME_UNUSED)
        return RESULT_UNUSED;
    /* A session that loaded a second module has run the first, so the device works. */
    if (session_end_all_loads_failed(end) || end->all_calls_failed ||
        (outcome_is_failure(end->outcome) && end->load_count <= 1))
        return RESULT_FAILURE;
    return end->load_count > 0 ? RESULT_SUCCESS : RESULT_UNKNOWN;
}

static void update_health(struct device *device, enum session_result result)
{
    struct health *health = &device->health;
    bool was_rested = health->rest_count > 0;
    health_record_session(health, result, device->transition_time, get_monotonic_seconds());
    if (health->rest_count > 0 && !was_rested)
        log_warning("device %s of key %s is rested: %u consecutive sessions failed while other "
                    "devices succeeded; last error: %s",
                    device->name, device->pool->key, health->failure_streak,
                    device->failures.last_error);
    else if (was_rested && health->rest_count == 0)
        log_info("device %s of key %s works again", device->name, device->pool->key);
}

static void update_unused_streak(struct device *device, bool is_unused)
{
    device->unused_streak = is_unused ? device->unused_streak + 1 : 0;
    if (device->unused_streak == UNREACHABLE_STREAK)
        log_warning("device %s of key %s is unreachable: %d clients in a row did not connect to "
                    "%s; check firewalls, and the server's --host, --allow and --custom-addr",
                    device->name, device->pool->key, UNREACHABLE_STREAK, device->address);
}

static void record_session(struct device *device, const struct session_end *end)
{
    struct tracker *tracker = device->peer->tracker;
    enum session_outcome outcome = session_end_get_outcome(end);
    tracker->outcome_counts[outcome]++;
    append_recent_session(device, outcome, end->seconds);
    if (device_failures_add_session(&device->failures, end)) {
        AUTO_FREE char *message = format_string("device %s of key %s failed: %s", device->name,
                                                device->pool->key, device->failures.last_error);
        listener_log_error(&tracker->listener, message);
    }
    update_unused_streak(device, outcome == OUTCOME_UNUSED);
    if (!device->grant.is_targeted)
        update_health(device, classify_session(end));
    device->grant.is_open = device->grant.is_targeted = false;
}

void sessions_close_grant(struct device *device, enum session_outcome outcome)
{
    if (device->grant.is_open)
        record_session(device, &(struct session_end){outcome, .seconds = get_monotonic_seconds() -
                                                                         device->transition_time});
}

void sessions_record_report(struct device *device, json_t *report_members,
                            const struct server_report *report)
{
    json_decref(device->report_members);
    device->report_members = json_incref(report_members);
    device->report = *report;
    if (device->reported_session_count >= 0 && report->has_last_session &&
        report->session_count > device->reported_session_count)
        record_session(device, &report->last_session);
    device->reported_session_count = report->session_count;

    bool is_lost = report->state == DEVICE_LOST;
    if (is_lost && report->trouble && !device_is_lost(device))
        device_failures_set_error(&device->failures, report->trouble);
    if (is_lost || report->state == DEVICE_DRAINED)
        device->grant.is_open = false; /* the server has invalidated the match key */
    device_set_lost(device, is_lost);
    device->is_leaving |= report->is_leaving;
}

void sessions_record_offer(struct device *device)
{
    /* An rpcstack server would have reported a session by now. An upstream server reports none. */
    bool is_unused = device->id || (device->grant.poll_count >= UNUSED_POLL_COUNT &&
                                    !is_upstream_proxy(device->peer));
    sessions_close_grant(device, is_unused ? OUTCOME_UNUSED : OUTCOME_UNKNOWN);
    device_set_lost(device, false);
    device->transition_time = get_monotonic_seconds();
}

void sessions_record_grant(struct device *device, const struct peer *client, const char *user,
                           bool is_targeted)
{
    free(device->grant.user);
    device->grant =
        (struct grant){true, is_targeted, client->address, user ? copy_string(user) : nullptr};
    device->grant_count++;
    device->transition_time = get_monotonic_seconds();
}

void sessions_record_disconnect(struct device *device)
{
    /* Android's server disconnects after every session. It does not poll, and sends a string port.
     */
    const struct peer *peer = device->peer;
    bool may_be_android = !peer->is_polling && peer->record.is_port_string;
    sessions_close_grant(device, device->report.is_stopping                  ? OUTCOME_STOPPED
                                 : may_be_android || is_upstream_proxy(peer) ? OUTCOME_UNKNOWN
                                                                             : OUTCOME_VANISHED);
}

void sessions_log_losses(const struct registry *registry)
{
    size_t line_count = 0;
    FOR_EACH_DEVICE (registry, device) {
        bool is_lost = device_is_lost(device);
        if (is_lost == device->is_loss_logged ||
            (is_lost && get_monotonic_seconds() - device->lost_time < LOSS_LOG_DELAY_SECONDS))
            continue;
        device->is_loss_logged = is_lost;
        log_line(is_lost ? LOG_WARNING : LOG_INFO, nullptr, "device %s of key %s is %s",
                 device->name, device->pool->key, is_lost ? "lost" : "back");
        if (++line_count == LOSS_LINES_PER_SECOND)
            return;
    }
}
