/* Pairs offers with requests. */
#include "roles/tracker/matching.h"

#include "protocol/tvm/tracker_link.h"
#include "roles/tracker/sessions.h"

#include <utlist.h>

static json_t *encode_server_host(const struct peer *client, const struct peer_offer *offer)
{
    if (offer->host)
        return json_string(offer->host);
    /* A remote client reaches a server that registered over loopback at the tracker's address. */
    union address address = offer->peer->address;
    if (address_is_loopback(&address) && !address_is_loopback(&client->address))
        address = get_local_address(stream_get_fd(&client->stream));
    return json_string(address_format_host(&address).text);
}

static void grant_offer(struct peer_offer *offer, struct peer *client, const char *user,
                        bool is_targeted)
{
    tracker_queue_message(&client->stream,
                          json_pack("[i [ois]]", TRACKER_SUCCESS, encode_server_host(client, offer),
                                    offer->port, offer->match_key));
    stream_flush(&client->stream);
    sessions_record_grant(offer->peer->device, client, user, is_targeted);
    peer_drop_offer(offer);
}

void match_requests(struct queue *queue)
{
    while (queue->free_count > 0 && queue->pending_count > 0) {
        struct peer_request *request =
            CONTAINER_OF(queue->requests[0], struct peer_request, request);
        struct peer *client = request->peer;
        grant_offer(CONTAINER_OF(queue->offers, struct peer_offer, offer), client, request->user,
                    false);
        history_record_grant(&client->tracker->history,
                             get_monotonic_seconds() - request->arrival_time);
        peer_drop_request(request);
    }
}

static bool is_in_service(const struct device *device)
{
    return !device_is_lost(device) && !device->is_recovering && !device_is_drained(device);
}

void cancel_targeted_lease(struct peer *client)
{
    if (client->target_device)
        DL_DELETE2(client->target_device->waiters, client, previous_waiter, next_waiter);
    client->target_device = nullptr;
}

static void grant_targeted_lease(struct device *device)
{
    struct peer *client = device->waiters;
    if (!client || !device->peer->offers || !is_in_service(device))
        return;
    cancel_targeted_lease(client);
    grant_offer(device->peer->offers, client, "rpcstack doctor", true);
}

void start_targeted_lease(struct device *device, struct peer *client)
{
    cancel_targeted_lease(client);
    client->target_device = device;
    DL_APPEND2(device->waiters, client, previous_waiter, next_waiter);
    grant_targeted_lease(device);
}

static bool must_withhold_offers(const struct device *device)
{
    return !device->health.is_in_service || device->is_paused;
}

static void update_offers(struct device *device)
{
    struct peer_offer *offer, *next;
    DL_FOREACH_SAFE (device->peer ? device->peer->offers : nullptr, offer, next) {
        if (must_withhold_offers(device)) {
            queue_withhold_offer(&offer->offer);
        } else if (offer_is_withheld(&offer->offer)) {
            queue_restore_offer(&offer->offer);
            match_requests(offer->offer.queue);
        }
    }
}

static void on_pause_end(struct ev_loop *, ev_timer *timer, int)
{
    update_availability(CONTAINER_OF(timer, struct device, pause_timer));
}

static void update_pause(struct device *device)
{
    double remaining_seconds = health_get_pause_end(&device->health) - get_monotonic_seconds();
    bool was_paused = device->is_paused;
    device->is_paused = remaining_seconds > 0;
    ev_timer_stop(event_loop, &device->pause_timer);
    if (device->is_paused) {
        ev_init(&device->pause_timer, on_pause_end);
        timer_arm(&device->pause_timer, remaining_seconds);
    }
    if (device->is_paused != was_paused)
        update_offers(device);
}

void update_availability(struct device *device)
{
    struct health_group *group = &device->pool->health;
    bool was_in_service = device->health.is_in_service;
    health_set_in_service(&device->health, is_in_service(device));
    update_pause(device);
    for (size_t count = health_begin_review(group); count > 0; count--)
        update_pause(CONTAINER_OF(health_get_next_suspect(group), struct device, health));
    if (device->health.is_in_service == was_in_service)
        return;
    grant_targeted_lease(device);
    update_offers(device);
}

void match_new_offer(struct peer_offer *offer)
{
    struct device *device = offer->peer->device;
    struct queue *queue = offer->offer.queue;
    if (must_withhold_offers(device))
        queue_withhold_offer(&offer->offer);
    grant_targeted_lease(device);
    match_requests(queue);
}
