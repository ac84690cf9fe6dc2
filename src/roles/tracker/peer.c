/* A peer's offers and requests. */
#include "roles/tracker/peer.h"

#include "base/text.h"

#include <utlist.h>

enum { USER_LENGTH_MAX = 64 };

bool peer_is_local(const struct peer *peer)
{
    union address local = get_local_address(stream_get_fd(&peer->stream));
    return address_is_loopback(&peer->address) ||
           string_equal(address_format_host(&peer->address).text, address_format_host(&local).text);
}

bool peer_is_in_stack(const struct peer *peer, pid_t supervisor_pid)
{
    return supervisor_pid == getppid() && peer_is_local(peer);
}

struct peer_offer *peer_add_offer(struct peer *peer, struct queue *queue,
                                  const struct put_message *put)
{
    struct peer_offer *offer = NEW(struct peer_offer);
    *offer = (struct peer_offer){.peer = peer,
                                 .host = put->host ? copy_string(put->host) : nullptr,
                                 .port = put->port,
                                 .match_key = copy_string(put->match_key)};
    DL_APPEND(peer->offers, offer);
    peer->offer_count++;
    queue_add_offer(queue, &offer->offer);
    return offer;
}

void peer_drop_offer(struct peer_offer *offer)
{
    queue_remove_offer(&offer->offer);
    DL_DELETE(offer->peer->offers, offer);
    offer->peer->offer_count--;
    free(offer->host);
    free(offer->match_key);
    free(offer);
}

void peer_add_request(struct peer *peer, struct queue *queue, const struct request_message *message)
{
    struct peer_request *request = NEW(struct peer_request);
    *request = (struct peer_request){
        .peer = peer,
        .arrival_time = get_monotonic_seconds(),
        .user = message->user ? escape_prefix(message->user, USER_LENGTH_MAX) : nullptr,
    };
    DL_APPEND(peer->requests, request);
    peer->request_count++;
    queue_add_request(queue, &request->request, message->priority);
}

void peer_drop_request(struct peer_request *request)
{
    queue_remove_request(&request->request);
    DL_DELETE(request->peer->requests, request);
    request->peer->request_count--;
    free(request->user);
    free(request);
}
