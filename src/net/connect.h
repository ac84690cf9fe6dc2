/* Outgoing TCP connections. */
#pragma once

#include "net/address.h"

/* A socket that becomes writable when the attempt has ended, or -1 with errno set. */
int connect_begin(const union address *address);
/* Call it once the socket is writable. Returns an errno value, or 0; the socket then blocks. */
int connect_finish(int fd);

/* For callers without an event loop. A name's addresses are tried in turn, and share `timeout`. */
int connect_and_wait(const struct endpoint *endpoint, double timeout);
