/* For --through-proxy: waits at a proxy for a client, and reconnects without limit. */
#pragma once

#include "config/settings.h"
#include "protocol/tvm/handshake.h"

/* `on_client` takes ownership of a connection whose handshake is complete. */
void proxy_link_start(const struct settings *settings,
                      void (*on_client)(int fd, const struct handshake *handshake));
void proxy_link_stop();
