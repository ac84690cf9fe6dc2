/* Handles the tracker protocol's seven messages. */
#pragma once

#include "roles/tracker/peer.h"

/* Queues the reply, unless that must wait for a device. A failure ends the connection. */
int dispatch_message(struct peer *peer, const struct tracker_message *message);
