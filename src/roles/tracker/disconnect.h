/* Ends a peer's connection. */
#pragma once

#include "roles/tracker/peer.h"

/* Frees the peer, with its offers and requests. `error` is logged, unless it is nullptr. */
void disconnect_peer(struct peer *peer, const char *error);
