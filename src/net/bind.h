/* Finds a port to listen on. */
#pragma once

#include "net/address.h"

/* Ports that are unbound, but reserved for other children. All zero is an empty set. */
struct ports {
    uint8_t bits[(UINT16_MAX + 1) / 8];
};

static inline void ports_add(struct ports *ports, int port)
{
    ports->bits[port / 8] |= (uint8_t)(1 << port % 8);
}

static inline bool ports_contain(const struct ports *ports, int port)
{
    return ports && ports->bits[port / 8] >> port % 8 & 1;
}

/*
 * Listens on the first free port from `port` up to but excluding `port_end`. Port 0 means any.
 * `reserved` may be nullptr.
 */
int listen_on(const char *host, int port, int port_end, const struct ports *reserved);

/* Fails if clients that are sent to the custom address would reach this host but no listener. */
int check_custom_address(const struct endpoint *custom, const union address *bound);
