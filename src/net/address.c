/* Parses, resolves and prints addresses. */
#include "net/address.h"

#include "base/error.h"
#include "base/text.h"

#include <ctype.h>
#include <netdb.h>
#include <stdio.h>

int endpoint_parse(const char *text, struct endpoint *endpoint)
{
    const char *host = text, *colon = strchr(text, ':');
    const char *suffix = colon && !strchr(colon + 1, ':') ? colon : text + strlen(text);
    size_t length = (size_t)(suffix - host);
    if (*text == '[' && strchr(text, ']')) {
        length = strcspn(++host, "]");
        suffix = host + length + 1;
    }
    struct endpoint parsed = {};
    if (length < sizeof parsed.host)
        memcpy(parsed.host, host, length);
    bool is_valid = *parsed.host;
    for (const char *cursor = parsed.host; *cursor; cursor++)
        is_valid &= isascii(*cursor) && (isalnum(*cursor) || strchr("._-:%", *cursor));
    if (!is_valid || (*suffix && *suffix != ':'))
        return fail("'%s' is not HOST, HOST:PORT or [IPV6]:PORT", text);
    long long port = 0;
    if (*suffix && parse_integer(suffix + 1, 1, UINT16_MAX, &port) < 0)
        return fail("the port %s", get_error_message());
    parsed.port = (int)port;
    *endpoint = parsed;
    return 0;
}

struct label endpoint_format(const char *host, int port)
{
    struct label label;
    snprintf(label.text, sizeof label.text, strchr(host, ':') ? "[%.255s]:%d" : "%.255s:%d", host,
             port);
    return label;
}

static union address unmap_ipv4(union address address)
{
    if (address.any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr))
        return address;
    union address ipv4 = {.v4 = {.sin_family = AF_INET, .sin_port = address.v6.sin6_port}};
    memcpy(&ipv4.v4.sin_addr, address.v6.sin6_addr.s6_addr + 12, 4);
    return ipv4;
}

union address get_local_address(int fd)
{
    union address address = {};
    getsockname(fd, &address.any, &(socklen_t){sizeof address});
    return unmap_ipv4(address);
}

union address get_peer_address(int fd)
{
    union address address = {};
    getpeername(fd, &address.any, &(socklen_t){sizeof address});
    return unmap_ipv4(address);
}

struct label address_format_host(const union address *address)
{
    struct label label = {"unknown"};
    getnameinfo(&address->any, sizeof *address, label.text, HOST_MAX, nullptr, 0, NI_NUMERICHOST);
    return label;
}

struct label address_format(const union address *address)
{
    return endpoint_format(address_format_host(address).text, address_get_port(address));
}

int address_get_port(const union address *address)
{
    return ntohs(address->v4.sin_port); /* at the same offset in both families */
}

const uint8_t *address_get_bytes(const union address *address, size_t *size)
{
    bool v6 = address->any.sa_family == AF_INET6;
    *size = v6 ? 16 : 4;
    return v6 ? address->v6.sin6_addr.s6_addr : (const uint8_t *)&address->v4.sin_addr;
}

bool address_is_loopback(const union address *address)
{
    if (address->any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
    return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

bool address_is_wildcard(const union address *address)
{
    size_t size;
    const uint8_t *bytes = address_get_bytes(address, &size);
    return memcmp(bytes, &in6addr_any, size) == 0;
}

struct label address_get_reachable_host(const union address *bound)
{
    /* A wildcard listener takes IPv4 in either family. */
    return address_is_wildcard(bound) ? (struct label){LOOPBACK} : address_format_host(bound);
}

struct addresses resolve_endpoint(const struct endpoint *endpoint, bool numeric_only)
{
    struct addrinfo *results;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                             .ai_flags = numeric_only ? AI_NUMERICHOST : 0};
    struct addresses addresses = {.error = getaddrinfo(endpoint->host, nullptr, &hints, &results)};
    if (addresses.error)
        return addresses;
    for (struct addrinfo *cursor = results; cursor && addresses.count < ADDRESSES_MAX;
         cursor = cursor->ai_next) {
        memcpy(&addresses.items[addresses.count], cursor->ai_addr, cursor->ai_addrlen);
        addresses.items[addresses.count++].v4.sin_port = htons((uint16_t)endpoint->port);
    }
    freeaddrinfo(results);
    return addresses;
}
