/* TCP addresses and sockets, for IPv4 and IPv6 alike. */
#pragma once

#include "base/util.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>

/* An IPv4 address that is mapped into IPv6 is always held as plain IPv4. */
union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

enum { HOST_MAX = 256 };
#define LOOPBACK "127.0.0.1"

/* A host name or numeric address, and a port that is 0 if none was specified. */
struct endpoint {
    char host[HOST_MAX];
    int port;
};

/* Returned by value, so that `.text` can be passed straight to a format. */
struct label {
    char text[HOST_MAX + 16];
};

/* HOST, HOST:PORT, [IPV6]:PORT or a bare IPv6 address. */
int endpoint_parse(const char *text, struct endpoint *endpoint);
struct label endpoint_format(const char *host, int port);

union address get_local_address(int fd);
union address get_peer_address(int fd);
struct label address_format_host(const union address *address);
struct label address_format(const union address *address);
int address_get_port(const union address *address);
/* Returns the bytes of the host part, and sets *size to 4 or 16. */
const uint8_t *address_get_bytes(const union address *address, size_t *size);
bool address_is_loopback(const union address *address);
bool address_is_wildcard(const union address *address);
/* The host at which this machine reaches a listener of its own. */
struct label address_get_reachable_host(const union address *bound);

enum { ADDRESSES_MAX = 16 };

struct addresses {
    int error; /* as getaddrinfo() returns it */
    size_t count;
    union address items[ADDRESSES_MAX];
};

/* Blocks, unless `numeric_only` is set. */
struct addresses resolve_endpoint(const struct endpoint *endpoint, bool numeric_only);
