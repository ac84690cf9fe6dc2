/* Lists devices, leases a chosen one, and controls a command server for its stack. */
#include "roles/tracker/queries.h"

#include "protocol/tvm/tracker_link.h"
#include "roles/tracker/matching.h"
#include "roles/tracker/report.h"
#include "roles/tracker/sessions.h"

static bool has_record(const struct device *device, const json_t *record)
{
    return device && device->peer && json_equal(device->peer->record_members, record);
}

/* Each watcher asks every second, so its previous device is tried before the search. */
static struct device *find_watched_device(const struct peer *watcher, const json_t *record)
{
    const struct registry *registry = &watcher->tracker->registry;
    struct device *previous = registry_find_device(registry, watcher->watched_number);
    if (has_record(previous, record))
        return previous;
    FOR_EACH_DEVICE (registry, device)
        if (has_record(device, record))
            return device;
    return nullptr;
}

static bool may_control(const struct peer *watcher, const struct peer *server)
{
    return peer_is_local(watcher) || string_equal(address_format_host(&watcher->address).text,
                                                  address_format_host(&server->address).text);
}

static void set_withheld(struct device *device, const struct peer *watcher, bool is_withheld)
{
    if (is_withheld == (device->withheld_by == watcher) && device->watcher_deadline == 0)
        return;
    device->withheld_by = is_withheld ? watcher : nullptr;
    device->watcher_deadline = 0;
    drain_store_mark_changed(&watcher->tracker->drains);
}

static struct watch_reply handle_watch(struct peer *watcher, const struct watch_request *request)
{
    struct device *device = find_watched_device(watcher, request->record);
    if (!device || !may_control(watcher, device->peer))
        return (struct watch_reply){.is_refused = device};
    watcher->watched_number = device->number;
    device->is_leaving |= request->is_leaving;
    device->is_stack_local |= peer_is_in_stack(watcher, request->supervisor_pid);
    set_withheld(device, watcher, request->withhold);
    struct watch_reply reply = {.device_number = device->number,
                                .is_held = device_is_held(device),
                                .held_seconds = get_monotonic_seconds() - device->transition_time};
    bool is_over_limit =
        request->max_session_seconds > 0 && reply.held_seconds >= request->max_session_seconds;
    reply.must_end_session = reply.is_held && (request->kick || is_over_limit);
    if (reply.must_end_session)
        sessions_close_grant(device, request->kick ? OUTCOME_KICKED : OUTCOME_TIMEOUT);
    update_availability(device);
    return reply;
}

static void lease_device(struct peer *client, json_int_t device_number)
{
    struct device *device = registry_find_device(&client->tracker->registry, device_number);
    if (device && device->peer)
        start_targeted_lease(device, client);
    else
        tracker_queue_message(&client->stream, json_integer(TRACKER_FAILURE));
}

void handle_query(struct peer *peer, const struct tracker_query *query)
{
    switch (query->kind) {
    case PING_PLAIN:
        tracker_queue_message(&peer->stream, json_integer(TRACKER_SUCCESS));
        break;
    case PING_DEVICES:
        tracker_queue_message(&peer->stream, report_encode_devices(&peer->tracker->registry));
        break;
    case PING_KEY_STATUS:
        tracker_queue_message(&peer->stream, report_encode_key_status(peer->tracker, query->key));
        break;
    case PING_LEASE_DEVICE:
        lease_device(peer, query->device_number);
        break;
    case PING_WATCH:
        struct watch_reply reply = handle_watch(peer, &query->watch);
        tracker_queue_message(&peer->stream, watch_reply_encode(&reply));
        break;
    }
}
