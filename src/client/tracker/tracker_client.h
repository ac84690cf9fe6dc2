/* The client's side of a tracker connection, for rpcstack's tracker and for TVM's. */
#pragma once

#include "client/transport/transport.h"

#include <jansson.h>

struct tracker_client {
    struct transport transport;
    bool has_handshake;
    struct buffer deferred_requests; /* TVM's tracker rejects any that precede its handshake */
};

/* Starts connecting. The client must be closed even if this fails. */
int tracker_client_open(struct tracker_client *client, const struct endpoint *tracker,
                        double timeout);
void tracker_client_close(struct tracker_client *client);

/* Queues a request, which it takes over. Requests may be pipelined. */
int tracker_client_send(struct tracker_client *client, json_t *request);
/* Parses the transport's input. Returns 1 with a new reference, 0 if it is incomplete, or -1. */
int tracker_client_receive(struct tracker_client *client, json_t **reply);

/* Sends one request, which it takes over, on a new connection, and blocks for the reply. */
json_t *query_tracker(const struct endpoint *tracker, double timeout, json_t *request);
