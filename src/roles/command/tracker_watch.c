/* Finds one server in a tracker's summary, and then polls the tracker about it. */
#include "roles/command/tracker_watch.h"

#include "base/error.h"
#include "base/text.h"
#include "protocol/tvm/device_state.h"

constexpr double STARTUP_POLL_SECONDS = 0.02;
constexpr double DRAINING_POLL_SECONDS = 0.1;
constexpr double NORMAL_POLL_SECONDS = 1;
constexpr double REPLY_TIMEOUT_SECONDS = 5;
constexpr double FIRST_OFFER_TIMEOUT_SECONDS = 0.5; /* from the server's UPDATE_INFO */
constexpr double LAUNCH_TIMEOUT_SECONDS = 10;
constexpr double ABSENCE_TIMEOUT_SECONDS = 2;

static bool is_watched_server(const struct tracker_watch *watch, const json_t *record)
{
    bool has_port = server_record_decode(record).port == watch->options.port;
    if (has_port || watch->options.shares_key)
        return has_port;
    for (size_t i = 0; i < json_array_size(watch->preexisting_records); i++)
        if (json_equal(record, json_array_get(watch->preexisting_records, i)))
            return false;
    return true;
}

static void notify_retirement(const struct tracker_watch *watch, bool has_session)
{
    (has_session ? watch->handlers->on_session_active : watch->handlers->on_idle)();
}

static void handle_summary(struct tracker_watch *watch, const struct key_summary *summary)
{
    json_t *own_record = nullptr, *record;
    size_t index;
    json_array_foreach (summary->records, index, record)
        if (is_watched_server(watch, record))
            own_record = record;
    bool are_all_free = summary->free_count >= (json_int_t)json_array_size(summary->records);
    /* TVM's tracker does not say which server is busy, so all servers of the key must be free. */
    if (watch->is_retiring && watch->reply.is_refused)
        notify_retirement(watch, own_record && !are_all_free);
    if (!own_record)
        return;
    json_decref(watch->record);
    watch->record = json_incref(own_record);
    watch->absence_deadline = get_monotonic_seconds() + ABSENCE_TIMEOUT_SECONDS;
    if (watch->first_seen_time == 0)
        watch->first_seen_time = get_monotonic_seconds();
    watch->is_registered |= are_all_free || get_monotonic_seconds() - watch->first_seen_time >
                                                FIRST_OFFER_TIMEOUT_SECONDS;
}

static void handle_watch_reply(struct tracker_watch *watch, struct watch_reply reply)
{
    watch->reply = reply;
    watch->has_reply = true;
    watch->is_reply_current = watch->link.pending_reply_count == 0;
    if (reply.is_refused && watch->options.max_session_seconds > 0) {
        set_error("max-session cannot be enforced for a command server: that needs rpcstack's "
                  "tracker, and either the tracker or the server on this host");
        watch->handlers->on_fatal_error();
        return;
    }
    if (reply.device_number)
        watch->absence_deadline = get_monotonic_seconds() + ABSENCE_TIMEOUT_SECONDS;
    watch->handlers->on_registered();
    if (reply.must_end_session)
        watch->handlers->on_restart_required(watch->is_kick_sent
                                                 ? "an operator ended the session (rpcstack kick)"
                                                 : "a session outlasted max-session");
    else if (watch->is_retiring && !reply.is_refused)
        notify_retirement(watch, reply.is_held);
}

/* Returns -1 if there is nothing more to poll for. */
static double get_poll_interval(const struct tracker_watch *watch)
{
    if (!watch->is_registered)
        return STARTUP_POLL_SECONDS;
    if (!watch->has_reply)
        return 0;
    if (watch->is_retiring || (watch->options.is_drained && watch->reply.is_held))
        return DRAINING_POLL_SECONDS;
    if (watch->reply.is_refused && !watch->is_detached)
        return -1;
    if (watch->options.max_session_seconds == 0)
        return NORMAL_POLL_SECONDS;
    double remaining_seconds = watch->options.max_session_seconds - watch->reply.held_seconds;
    return MIN(MAX(remaining_seconds, STARTUP_POLL_SECONDS), NORMAL_POLL_SECONDS);
}

static void on_reply(struct tracker_link *link, json_t *reply)
{
    struct tracker_watch *watch = CONTAINER_OF(link, struct tracker_watch, link);
    struct key_summary summary = {};
    bool is_summary = key_summary_decode(reply, watch->options.key, &summary) == 0;
    json_auto_t *records = summary.records;
    if (!watch->is_launched) {
        watch->is_launched = true;
        watch->preexisting_records = json_incref(records);
        watch->handlers->on_tracker_connected();
    } else if (is_summary) {
        handle_summary(watch, &summary);
    } else {
        handle_watch_reply(watch, watch_reply_decode(reply));
    }
    if (!link->is_open)
        return; /* a handler has stopped the watch */
    double interval = get_poll_interval(watch);
    if (watch->is_detached && get_monotonic_seconds() > watch->absence_deadline)
        watch->handlers->on_restart_required("the command has ended, and no server is registered");
    else if (interval >= 0)
        timer_arm(&watch->poll_timer, interval);
    else
        tracker_watch_stop(watch);
}

static void queue_watch_request(struct tracker_watch *watch)
{
    watch->is_kick_sent = watch->is_kick_pending;
    watch->is_kick_pending = false;
    struct watch_request request = {.record = watch->record,
                                    .supervisor_pid = getppid(),
                                    .withhold = watch->options.is_drained || watch->is_retiring,
                                    .is_leaving = watch->is_retiring,
                                    .kick = watch->is_kick_sent,
                                    .max_session_seconds = watch->options.max_session_seconds};
    tracker_link_queue_request(&watch->link, watch_request_encode(&request));
}

static void poll_tracker(struct tracker_link *link)
{
    struct tracker_watch *watch = CONTAINER_OF(link, struct tracker_watch, link);
    bool is_controllable = watch->is_registered && !watch->reply.is_refused;
    /* A server that the tracker does not know may have registered again, at another address. */
    if (!is_controllable || (watch->has_reply && !watch->reply.device_number))
        tracker_link_queue_request(link, json_pack("[i]", TRACKER_SUMMARY));
    if (is_controllable)
        queue_watch_request(watch);
    tracker_link_flush(link);
}

static void on_link_lost(struct tracker_link *link)
{
    struct tracker_watch *watch = CONTAINER_OF(link, struct tracker_watch, link);
    watch->absence_deadline =
        get_monotonic_seconds() + LAUNCH_TIMEOUT_SECONDS; /* the server must reconnect too */
    timer_arm(&watch->poll_timer, NORMAL_POLL_SECONDS);
    watch->handlers->on_tracker_unavailable();
}

static void on_poll_timer(struct ev_loop *, ev_timer *timer, int)
{
    struct tracker_link *link = &CONTAINER_OF(timer, struct tracker_watch, poll_timer)->link;
    if (link->is_open) {
        poll_tracker(link);
        return;
    }
    tracker_link_close(link); /* it may still be connecting */
    tracker_link_open(link);
}

static void poll_immediately(struct tracker_watch *watch)
{
    watch->is_reply_current = false;
    if (watch->is_registered)
        timer_arm(&watch->poll_timer, 0);
}

void tracker_watch_start(struct tracker_watch *watch, const struct watch_options *options,
                         const struct watch_handlers *handlers)
{
    *watch = (struct tracker_watch){
        .options = *options,
        .handlers = handlers,
        .link = {poll_tracker, on_reply, on_link_lost, options->tracker, REPLY_TIMEOUT_SECONDS},
    };
    ev_init(&watch->poll_timer, on_poll_timer);
    timer_arm(&watch->poll_timer, 0);
}

void tracker_watch_detach(struct tracker_watch *watch)
{
    watch->is_detached = true;
    watch->absence_deadline =
        get_monotonic_seconds() +
        (watch->is_registered ? ABSENCE_TIMEOUT_SECONDS : LAUNCH_TIMEOUT_SECONDS);
    poll_immediately(watch);
}

void tracker_watch_retire(struct tracker_watch *watch)
{
    watch->is_retiring = true;
    watch->is_registered |= watch->record != nullptr;
    if (watch->is_registered)
        poll_immediately(watch);
    else
        watch->handlers->on_idle();
}

void tracker_watch_set_drained(struct tracker_watch *watch, bool is_drained)
{
    watch->options.is_drained = is_drained;
    poll_immediately(watch);
}

void tracker_watch_kick(struct tracker_watch *watch)
{
    watch->is_kick_pending = watch->link.is_open && watch->is_registered;
    poll_immediately(watch);
}

void tracker_watch_stop(struct tracker_watch *watch)
{
    tracker_link_close(&watch->link);
    ev_timer_stop(event_loop, &watch->poll_timer);
}

json_t *tracker_watch_encode_report(const struct tracker_watch *watch)
{
    const struct watch_reply *reply = &watch->reply;
    if (reply->is_refused)
        return json_pack("{sb}", "steerable", false);
    if (!reply->device_number)
        return json_object();
    /* Until the tracker has confirmed a drain, it may still grant the device. */
    enum device_state state = device_state_compute(&(struct device_condition){
        .is_held = reply->is_held || (watch->options.is_drained && !watch->is_reply_current),
        .is_drained = watch->options.is_drained,
        .is_offered = true,
    });
    return json_pack("{ss sI so*}", "state", device_state_get_name(state), "number",
                     reply->device_number, "held_seconds",
                     reply->is_held ? json_from_seconds(reply->held_seconds) : nullptr);
}
