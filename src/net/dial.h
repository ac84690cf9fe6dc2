/* Connects to a host without blocking the loop, trying every address that it resolves to. */
#pragma once

#include "base/loop.h"
#include "net/address.h"

struct dial {
    /* Gets a blocking socket, or -1 with the reason in get_error_message(). Never called by
     * dial_start(). */
    void (*on_done)(struct dial *, int fd);
    ev_io resolver, attempts[ADDRESSES_MAX];
    ev_timer attempt_timer, deadline;
    union address addresses[ADDRESSES_MAX];
    size_t address_count, started_count, failed_count;
    double timeout;
    int error;
};

/* `timeout` covers connecting. Name resolution has the resolver's own timeout. */
void dial_start(struct dial *dial, const struct endpoint *endpoint, double timeout,
                void (*on_done)(struct dial *, int fd));
void dial_cancel(struct dial *dial);
