/* rpcstack's extensions of the tracker protocol; see tracker_message.h. */
#pragma once

#include "roles/tracker/peer.h"

/* Queues the reply to a PING, unless that must wait for a device. */
void handle_query(struct peer *peer, const struct tracker_query *query);
