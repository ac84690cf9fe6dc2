/*
 * Carries bytes between two sockets, both ways, without copying them through this process. Each
 * direction buffers at most one pipe's capacity, so a slow side applies backpressure.
 */
#pragma once

#include "base/loop.h"

struct relay {
    struct flow {
        struct relay *relay;
        ev_io source, sink;
        int pipe[2];
        size_t buffered_size;
    } flows[2];
    void (*on_end)(struct relay *);
};

/*
 * Makes the sockets non-blocking; the caller keeps ownership. The relay ends when one side has
 * closed, and all its data has been written to the other.
 */
int relay_start(struct relay *relay, int first_fd, int second_fd, void (*on_end)(struct relay *));
