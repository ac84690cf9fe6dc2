/* One handler for each message. */
#include "roles/tracker/dispatch.h"

#include "base/error.h"
#include "protocol/tvm/tracker_link.h"
#include "roles/tracker/disconnect.h"
#include "roles/tracker/matching.h"
#include "roles/tracker/queries.h"
#include "roles/tracker/sessions.h"

#include <utlist.h>

enum { OFFER_COUNT_MAX = 16384, REQUEST_COUNT_MAX = 1024, RECORD_SIZE_MAX = 16384 };

/* Python and C++ servers poll every 2 s. Android polls after 300 s, and iOS never. */
constexpr double POLL_INTERVAL_SECONDS_MAX = 5;

/* A server that reconnects after a partition or a reboot replaces its own half-open connection. */
static void attach_device(struct peer *peer, const struct identity *identity)
{
    struct registry *registry = &peer->tracker->registry;
    struct peer *stale_peer = registry_find_stale_peer(registry, identity);
    if (stale_peer)
        disconnect_peer(stale_peer, nullptr);
    registry_attach_peer(registry, peer, identity);
    if (peer->device->watcher_deadline > 0)
        device_wait_for_watcher(peer->device);
    drain_store_record_attach(&peer->tracker->drains);
}

static int handle_put(struct peer *peer, const struct put_message *put)
{
    if (peer->offer_count == OFFER_COUNT_MAX)
        return fail("the connection is over the limit of %d offers", OFFER_COUNT_MAX);
    struct queue *queue = queue_find_or_create(&peer->tracker->queues, put->key);
    if (!queue)
        return -1;
    if (!peer->device) {
        struct identity identity = identify_from_offer(peer, put);
        attach_device(peer, &identity);
    }
    sessions_record_offer(peer->device);
    update_availability(peer->device);
    tracker_queue_message(&peer->stream, json_integer(TRACKER_SUCCESS));
    match_new_offer(peer_add_offer(peer, queue, put));
    return 0;
}

static int handle_request(struct peer *peer, const struct request_message *request)
{
    if (peer->request_count == REQUEST_COUNT_MAX)
        return fail("the connection is over the limit of %d waiting requests", REQUEST_COUNT_MAX);
    struct queue *queue = queue_find_or_create(&peer->tracker->queues, request->key);
    if (!queue)
        return -1;
    peer_add_request(peer, queue, request);
    match_requests(queue);
    return 0;
}

/* Clients need a full address in every record, but servers up to TVM 0.7 send none. */
static int merge_record(struct peer *peer, json_t *members)
{
    if (!peer->record_members)
        peer->record_members = json_pack("{s[ni]}", "addr", address_get_port(&peer->address));
    json_object_update(peer->record_members, members);
    json_t *address = json_object_get(peer->record_members, "addr");
    if (json_is_null(json_array_get(address, 0)))
        json_array_set_new(address, 0, json_string(address_format_host(&peer->address).text));
    peer->record = server_record_decode(peer->record_members);
    if (json_dumpb(peer->record_members, nullptr, 0, 0) > RECORD_SIZE_MAX)
        return fail("the server's record is over the limit of %d bytes", RECORD_SIZE_MAX);
    json_object_del(peer->record_members, DEVICE_REPORT);
    return 0;
}

static void handle_report(struct peer *peer, json_t *members, const struct server_report *report)
{
    struct identity identity;
    bool is_first_report = !peer->device;
    if (is_first_report && identify_from_report(peer, report, &identity))
        attach_device(peer, &identity);
    while (peer->offers) /* a server reports only when it has no valid offer */
        peer_drop_offer(peer->offers);
    peer->is_polling = true;
    if (!peer->device)
        return;
    if (is_first_report && !report->board)
        peer->device->is_stack_local |= peer_is_in_stack(peer, report->supervisor_pid);
    sessions_record_report(peer->device, members, report);
    update_availability(peer->device);
}

static int handle_update(struct peer *peer, const struct update_message *update)
{
    if (merge_record(peer, update->members) < 0)
        return -1;
    if (update->report_members)
        handle_report(peer, update->report_members, &update->report);
    tracker_queue_message(&peer->stream, json_integer(TRACKER_SUCCESS));
    return 0;
}

static json_t *encode_summary(const struct tracker *tracker)
{
    json_t *queue_info = json_object(), *server_info = json_array();
    for (const struct queue *queue = tracker->queues.queues; queue; queue = queue->hh.next)
        json_object_set_new(queue_info, queue->key,
                            json_pack("{sI sI}", "free", (json_int_t)queue->free_count, "pending",
                                      (json_int_t)queue->pending_count));
    const struct peer *peer;
    DL_FOREACH (tracker->peers, peer)
        if (peer->record.key && skip_prefix(peer->record.key, "server"))
            json_array_append(server_info, peer->record_members);
    return json_pack("[i {so so}]", TRACKER_SUCCESS, "queue_info", queue_info, "server_info",
                     server_info);
}

static void handle_poll(struct peer *peer)
{
    json_t *match_keys = json_array();
    const struct peer_offer *offer;
    DL_FOREACH (peer->offers, offer)
        json_array_append_new(match_keys, json_string(offer->match_key));
    if (peer->device)
        peer->device->grant.poll_count++;
    peer->is_polling |=
        get_monotonic_seconds() - peer->last_message_time < POLL_INTERVAL_SECONDS_MAX;
    tracker_queue_message(&peer->stream, match_keys);
}

int dispatch_message(struct peer *peer, const struct tracker_message *message)
{
    switch (message->code) {
    case TRACKER_PUT:
        return handle_put(peer, &message->put);
    case TRACKER_REQUEST:
        return handle_request(peer, &message->request);
    case TRACKER_UPDATE_INFO:
        return handle_update(peer, &message->update);
    case TRACKER_PING:
        handle_query(peer, &message->query);
        break;
    case TRACKER_STOP: /* no stop key is valid */
        tracker_queue_message(&peer->stream, json_integer(TRACKER_FAILURE));
        break;
    case TRACKER_SUMMARY:
        tracker_queue_message(&peer->stream, encode_summary(peer->tracker));
        break;
    case TRACKER_PENDING_KEYS:
        handle_poll(peer);
        break;
    }
    return 0;
}
