/* Releases everything that refers to a peer. */
#include "roles/tracker/disconnect.h"

#include "protocol/tvm/tracker_link.h"
#include "roles/tracker/matching.h"
#include "roles/tracker/sessions.h"

#include <utlist.h>

static void detach_watcher(const struct peer *watcher)
{
    FOR_EACH_DEVICE (&watcher->tracker->registry, device)
        if (device->withheld_by == watcher)
            device_wait_for_watcher(device);
}

static void detach_device(struct peer *server)
{
    for (struct peer *client; (client = server->device->waiters);) {
        cancel_targeted_lease(client);
        tracker_queue_message(&client->stream, json_integer(TRACKER_FAILURE));
        stream_flush(&client->stream);
    }
    sessions_record_disconnect(server->device);
    struct device *remaining = registry_detach_peer(&server->tracker->registry, server);
    if (remaining)
        update_availability(remaining);
}

void disconnect_peer(struct peer *peer, const char *error)
{
    if (error) {
        AUTO_FREE char *message =
            format_string("dropped %s: %s", address_format(&peer->address).text, error);
        listener_log_error(&peer->tracker->listener, message);
    }
    while (peer->offers)
        peer_drop_offer(peer->offers);
    while (peer->requests)
        peer_drop_request(peer->requests);
    cancel_targeted_lease(peer);
    if (peer->watched_number)
        detach_watcher(peer);
    if (peer->device)
        detach_device(peer);
    ev_timer_stop(event_loop, &peer->silence_timer);
    stream_close(&peer->stream);
    DL_DELETE(peer->tracker->peers, peer);
    json_decref(peer->record_members);
    free(peer);
}
