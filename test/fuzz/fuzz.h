/* Helpers that the fuzzers share. */
#pragma once

#include "base/loop.h"

#include <sys/socket.h>

int LLVMFuzzerTestOneInput(const char *data, size_t size);

/* Returns a socket that yields `data` and then EOF. *peer_fd is its other end. */
static inline int open_socket_with_data(const char *data, size_t size, int *peer_fd)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) < 0 ||
        write_all(pair[1], data, size) < 0)
        abort();
    shutdown(pair[1], SHUT_WR);
    *peer_fd = pair[1];
    return pair[0];
}

static inline void run_loop_iterations(int iteration_count)
{
    if (!event_loop)
        loop_open(EVBACKEND_POLL);
    while (iteration_count-- > 0)
        ev_run(event_loop, EVRUN_NOWAIT);
}
