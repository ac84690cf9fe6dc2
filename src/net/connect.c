/* Connects to one address. */
#include "net/connect.h"

#include "base/error.h"
#include "os/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>

int connect_begin(const union address *address)
{
    AUTO_CLOSE int fd =
        socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    /* Lets a listener bind this ephemeral port, also while the socket is in TIME_WAIT. */
    set_socket_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    return connect(fd, &address->any, sizeof *address) < 0 && errno != EINPROGRESS ? -1
                                                                                   : take_fd(&fd);
}

int connect_finish(int fd)
{
    int error = 0;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    /* Repeatedly connecting to a closed local port can connect a socket to itself. */
    union address local = get_local_address(fd), peer = get_peer_address(fd);
    if (!error && string_equal(address_format(&local).text, address_format(&peer).text))
        return ECONNREFUSED;
    fcntl(fd, F_SETFL, 0);
    return error;
}

static int wait_for_connection(int fd, double deadline)
{
    while (poll(&(struct pollfd){fd, POLLOUT, 0}, 1,
                (int)MIN(MAX(deadline - get_monotonic_seconds(), 0) * 1e3 + 1, INT_MAX)) != 1)
        if (get_monotonic_seconds() >= deadline)
            return ETIMEDOUT;
    return connect_finish(fd);
}

int connect_and_wait(const struct endpoint *endpoint, double timeout)
{
    struct addresses addresses = resolve_endpoint(endpoint, false);
    if (addresses.error)
        return fail("cannot find %s: %s", endpoint->host, gai_strerror(addresses.error));
    int error = 0;
    for (size_t i = 0; i < addresses.count; i++) {
        AUTO_CLOSE int fd = connect_begin(&addresses.items[i]);
        if (!(error = fd < 0 ? errno
                             : wait_for_connection(fd, get_monotonic_seconds() +
                                                           timeout / (double)addresses.count)))
            return take_fd(&fd);
    }
    return fail_with_code(ERROR_UNREACHABLE, "cannot connect to %s: %s",
                          endpoint_format(endpoint->host, endpoint->port).text, strerror(error));
}
