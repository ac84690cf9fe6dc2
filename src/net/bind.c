/* Binds listeners, and detects local addresses that have none. */
#include "net/bind.h"

#include "base/error.h"
#include "os/socket.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>

static struct addresses resolve_host(const char *host, int port)
{
    struct endpoint endpoint = {.port = port};
    snprintf(endpoint.host, sizeof endpoint.host, "%s", host);
    return resolve_endpoint(&endpoint, false);
}

static int create_bound_socket(const union address *address)
{
    AUTO_CLOSE int fd =
        socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    set_socket_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->any.sa_family == AF_INET6)
        set_socket_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    return fd < 0 || bind(fd, &address->any, sizeof *address) < 0 ? -1 : take_fd(&fd);
}

static int listen_in_range(union address address, int port, int port_end,
                           const struct ports *reserved)
{
    for (int attempts_left = port ? MAX(port_end - port, 1) : 16; attempts_left > 0;
         attempts_left--, port += port > 0) {
        if (port && ports_contain(reserved, port))
            continue;
        address.v4.sin_port = htons((uint16_t)port);
        /* Two processes can both bind a port and only one listen, so use a new socket each time. */
        AUTO_CLOSE int fd = create_bound_socket(&address);
        if (fd < 0 || listen(fd, INT16_MAX) < 0) {
            if (errno != EADDRINUSE)
                return -1;
            continue;
        }
        union address bound = get_local_address(fd);
        if (!ports_contain(reserved, address_get_port(&bound)))
            return take_fd(&fd);
    }
    errno = EADDRINUSE;
    return -1;
}

int listen_on(const char *host, int port, int port_end, const struct ports *reserved)
{
    struct addresses addresses = resolve_host(host, port);
    if (addresses.error)
        return fail("cannot listen on %s: %s", host, gai_strerror(addresses.error));
    for (size_t i = 0; i < addresses.count; i++) {
        int fd = listen_in_range(addresses.items[i], port, port_end, reserved);
        if (fd >= 0)
            return fd;
        if (errno == EADDRINUSE)
            break; /* clients would reach the other program at this name */
    }
    if (errno == EADDRINUSE && port_end > port + 1)
        return fail("no free port on %s: all from %d to %d are in use", host, port, port_end - 1);
    int error = errno;
    return fail("cannot listen on %s: %s", endpoint_format(host, port).text, strerror(error));
}

/* The kernel reaches an address of this host from that same address. Nothing is sent. */
static bool is_local_address(const union address *address)
{
    AUTO_CLOSE int fd = socket(address->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, &address->any, sizeof *address) < 0)
        return false;
    union address source = get_local_address(fd);
    return string_equal(address_format_host(&source).text, address_format_host(address).text);
}

static bool is_local_and_unbound(const union address *address)
{
    AUTO_CLOSE int unused = address_is_loopback(address) || !is_local_address(address)
                                ? -1
                                : create_bound_socket(address);
    return unused >= 0;
}

int check_custom_address(const struct endpoint *custom, const union address *bound)
{
    /* Another port, or a loopback address, is the local end of a tunnel that may start later. */
    if (!*custom->host || (custom->port && custom->port != address_get_port(bound)))
        return 0;
    struct addresses addresses = resolve_host(custom->host, address_get_port(bound));
    for (size_t i = 0; i < addresses.count; i++)
        if (!is_local_and_unbound(&addresses.items[i]))
            return 0;
    if (addresses.error)
        return 0;
    return fail("--custom-addr %s is an address of this host, but rpcstack listens on %s, so no "
                "client could connect; use --host %s",
                custom->host, address_format_host(bound).text, custom->host);
}
