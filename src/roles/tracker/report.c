/* Encodes devices and queues as JSON. */
#include "roles/tracker/report.h"

#include "base/text.h"
#include "roles/tracker/wait_reasons.h"

enum { WAITERS_PER_QUEUE_MAX = 100, WAITERS_PER_STATUS_MAX = 10000 };

static json_t *encode_recent_sessions(const struct device *device)
{
    json_t *sessions = json_array();
    for (size_t i = device->session_count - MIN(device->session_count, RECENT_SESSION_COUNT);
         i < device->session_count; i++) {
        const struct recent_session *session = &device->recent_sessions[i % RECENT_SESSION_COUNT];
        json_array_append_new(
            sessions, json_pack("[s o o]", outcome_get_name(session->outcome),
                                json_from_seconds(get_monotonic_seconds() - session->end_time),
                                json_from_seconds(session->seconds)));
    }
    return sessions;
}

static json_t *encode_device_summary(const struct device *device)
{
    bool is_lost = device_is_lost(device);
    char lost_at[32];
    if (is_lost)
        strftime(lost_at, sizeof lost_at, "%FT%TZ",
                 gmtime_r(&device->lost_wall_time, &(struct tm){}));
    json_t *members = json_pack(
        "{sI ss ss ss ss ss? so?}", "number", device->number, "key", device->pool->key, "name",
        device->name, "address", device->address, "state",
        device_state_get_name(device_get_state(device)), "lost_at", is_lost ? lost_at : nullptr,
        "lost_seconds",
        is_lost ? json_from_seconds(get_monotonic_seconds() - device->lost_time) : nullptr);
    device_failures_encode(&device->failures, members);
    return members;
}

static json_t *encode_device(const struct device *device)
{
    bool is_held = device_is_held(device), is_granted = is_held && device->grant.is_open;
    double idle_seconds = device_is_lost(device) ? -1 : device_get_idle_seconds(device);
    json_t *members = encode_device_summary(device);
    json_object_update_new(
        members,
        json_pack("{sb ss? ss? ss? ss? so? so? sI sI so}", "drained", device->is_drained, "runtime",
                  device->report.runtime, "session", is_held ? device->report.session_id : nullptr,
                  "holder", is_granted ? address_format_host(&device->grant.holder).text : nullptr,
                  "user", is_granted ? device->grant.user : nullptr, "held_seconds",
                  is_held ? json_from_seconds(get_monotonic_seconds() - device->transition_time)
                          : nullptr,
                  "idle_seconds", idle_seconds < 0 ? nullptr : json_from_seconds(idle_seconds),
                  "grants", device->grant_count, "recoveries", device->recovery_count, "recent",
                  encode_recent_sessions(device)));
    return members;
}

json_t *report_encode_devices(const struct registry *registry)
{
    json_t *devices = json_array();
    FOR_EACH_DEVICE (registry, device)
        json_array_append_new(devices, encode_device_summary(device));
    return devices;
}

json_t *report_encode_key_status(const struct tracker *tracker, const char *key)
{
    const struct pool *pool = registry_find_pool(&tracker->registry, key);
    const struct queue *queue = queue_find(&tracker->queues, key);
    json_int_t available_count = 0, unavailable_count = 0;
    FOR_EACH_POOL_DEVICE (pool, device) {
        if (device->health.is_in_service && health_get_state(&device->health) != HEALTH_RESTED)
            available_count++;
        else
            unavailable_count++;
    }
    AUTO_FREE char *reason = describe_wait_reason(&tracker->registry, key);
    return json_pack("{sI sI sI sI ss?}", "devices", available_count, "unavailable",
                     unavailable_count, "free", (json_int_t)(queue ? queue->free_count : 0),
                     "pending", (json_int_t)(queue ? queue->pending_count : 0), "reason", reason);
}

static json_t *encode_queue(const struct queue *queue, size_t *waiter_budget)
{
    json_t *waiters = json_array();
    const struct request *requests[WAITERS_PER_QUEUE_MAX];
    size_t count = queue_list_requests(queue, requests, MIN(*waiter_budget, COUNT(requests)));
    *waiter_budget -= count;
    for (size_t i = 0; i < count; i++) {
        const struct peer_request *request =
            CONTAINER_OF(requests[i], struct peer_request, request);
        json_array_append_new(
            waiters,
            json_pack("{ss ss? sf so}", "peer", address_format(&request->peer->address).text,
                      "user", request->user, "priority", requests[i]->priority, "waited_seconds",
                      json_from_seconds(get_monotonic_seconds() - request->arrival_time)));
    }
    return json_pack("{ss sI sI so}", "key", queue->key, "free", (json_int_t)queue->free_count,
                     "pending", (json_int_t)queue->pending_count, "waiters", waiters);
}

json_t *report_encode_status(const struct tracker *tracker)
{
    json_t *devices = json_array(), *queues = json_array(), *sessions = json_object();
    FOR_EACH_DEVICE (&tracker->registry, device)
        json_array_append_new(devices, encode_device(device));
    size_t waiter_budget = WAITERS_PER_STATUS_MAX;
    for (const struct queue *queue = tracker->queues.queues; queue; queue = queue->hh.next)
        json_array_append_new(queues, encode_queue(queue, &waiter_budget));
    for (enum session_outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        if (tracker->outcome_counts[outcome])
            json_object_set_new(sessions, outcome_get_name(outcome),
                                json_integer(tracker->outcome_counts[outcome]));
    return json_pack("{so so so so ss*}", "devices", devices, "queues", queues, "sessions",
                     sessions, "history", history_encode(&tracker->history), "trouble",
                     tracker->drains.error);
}
