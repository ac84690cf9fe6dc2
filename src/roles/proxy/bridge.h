/* Carries one WebSocket's messages as a TCP stream, and back, a bounded amount at a time. */
#pragma once

#include "net/address.h"
#include "net/http.h"

int bridge_load_library();
void bridge_start(const struct http_upgrade *web, const struct endpoint *destination);
