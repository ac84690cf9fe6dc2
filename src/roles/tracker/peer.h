/* A connection to the tracker: a server, a proxy or a client. */
#pragma once

#include "net/address.h"
#include "net/stream.h"
#include "protocol/tvm/tracker_message.h"
#include "roles/tracker/queue.h"

struct peer_offer {
    struct offer offer;
    struct peer *peer;
    struct peer_offer *prev, *next;
    char *host; /* nullptr for the peer's own address */
    int port;
    char *match_key;
};

struct peer_request {
    struct request request;
    struct peer *peer;
    struct peer_request *prev, *next;
    double arrival_time;
    char *user; /* or nullptr */
    bool is_wait_logged;
};

struct peer {
    struct tracker *tracker;
    struct stream stream;
    union address address;
    struct peer *prev, *next;
    bool has_sent_magic;
    struct peer_offer *offers;
    struct peer_request *requests;
    size_t offer_count, request_count;
    json_t *record_members;      /* the merge of its UPDATE_INFO messages, or nullptr */
    struct server_record record; /* borrows from record_members */

    ev_timer silence_timer;
    double last_message_time;
    bool is_polling; /* it sends a message every few seconds while it has an offer */
    bool is_silent;  /* it has stopped doing so, and its offers are withheld */

    struct device *device;        /* that it serves, or nullptr */
    struct device *target_device; /* that it waits for in a targeted lease, or nullptr */
    struct peer *previous_waiter, *next_waiter; /* for the same target_device */
    json_int_t watched_number;                  /* of the device in its last watch request, or 0 */
};

bool peer_is_local(const struct peer *peer);
/* Whether the peer, which says that it is a child of `supervisor_pid`, is in this stack. */
bool peer_is_in_stack(const struct peer *peer, pid_t supervisor_pid);

struct peer_offer *peer_add_offer(struct peer *peer, struct queue *queue,
                                  const struct put_message *put);
void peer_drop_offer(struct peer_offer *offer);
void peer_add_request(struct peer *peer, struct queue *queue,
                      const struct request_message *message);
void peer_drop_request(struct peer_request *request);
