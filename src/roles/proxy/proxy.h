/* The proxy pairs servers and clients that both connect to it. Its gateway lets them use WebSocket.
 */
#pragma once

#include "os/process.h"

extern const struct entry proxy_entry, gateway_entry;
