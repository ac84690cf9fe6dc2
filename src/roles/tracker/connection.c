/* Reads and decodes a peer's messages, and detects a server that has stopped polling. */
#include "roles/tracker/connection.h"

#include "base/log.h"
#include "protocol/tvm/tracker_link.h"
#include "roles/tracker/disconnect.h"
#include "roles/tracker/dispatch.h"
#include "roles/tracker/matching.h"

#include <utlist.h>

constexpr size_t MESSAGE_SIZE_MAX = MIB(1);
constexpr double MAGIC_TIMEOUT_SECONDS = 10;
constexpr double SILENCE_TIMEOUT_SECONDS = 7;

static void set_silent(struct peer *peer, bool is_silent)
{
    peer->is_silent = is_silent;
    device_set_lost(peer->device, is_silent);
    update_availability(peer->device);
}

static void on_silence_timeout(struct ev_loop *, ev_timer *timer, int)
{
    struct peer *peer = CONTAINER_OF(timer, struct peer, silence_timer);
    if (!peer->has_sent_magic) {
        disconnect_peer(peer, "the handshake timed out");
        return;
    }
    if (!peer->offers)
        return; /* a busy server may be silent for as long as its session lasts */
    log_warning("%s has gone silent; its offer is withheld", address_format(&peer->address).text);
    set_silent(peer, true);
}

static ssize_t echo_magic(struct peer *peer, const char *data, size_t size)
{
    ssize_t consumed = tracker_parse_magic(data, size);
    if (consumed <= 0)
        return consumed;
    stream_queue(&peer->stream, data, (size_t)consumed);
    peer->has_sent_magic = true;
    ev_timer_stop(event_loop, &peer->silence_timer);
    return consumed;
}

static ssize_t on_data(struct stream *stream, const char *data, size_t size)
{
    struct peer *peer = CONTAINER_OF(stream, struct peer, stream);
    if (!peer->has_sent_magic)
        return echo_magic(peer, data, size);
    json_auto_t *value = nullptr;
    ssize_t consumed = tracker_parse_message(data, size, MESSAGE_SIZE_MAX, &value);
    if (consumed <= 0)
        return consumed;
    if (peer->is_silent)
        set_silent(peer, false);
    struct tracker_message message;
    if (tracker_message_decode(value, &message) < 0 || dispatch_message(peer, &message) < 0)
        return -1;
    peer->last_message_time = get_monotonic_seconds();
    if (peer->is_polling && peer->offers)
        timer_arm(&peer->silence_timer, SILENCE_TIMEOUT_SECONDS);
    else
        ev_timer_stop(event_loop, &peer->silence_timer);
    return consumed;
}

static void on_close(struct stream *stream, const char *error)
{
    disconnect_peer(CONTAINER_OF(stream, struct peer, stream), error);
}

void connection_serve(struct tracker *tracker, int fd)
{
    static const struct stream_handlers handlers = {on_data, on_close};
    struct peer *peer = NEW(struct peer);
    peer->tracker = tracker;
    peer->address = get_peer_address(fd);
    DL_APPEND(tracker->peers, peer);
    stream_open(&peer->stream, fd, &handlers);
    ev_init(&peer->silence_timer, on_silence_timeout);
    timer_arm(&peer->silence_timer, MAGIC_TIMEOUT_SECONDS);
}
