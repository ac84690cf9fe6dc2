/* A listener that reads each connection's handshake first. No connection blocks another. */
#pragma once

#include "config/settings.h"
#include "net/listener.h"
#include "protocol/tvm/handshake.h"

/* A process has at most one. `on_handshake` takes ownership of the connection. */
int handshake_listener_open(int listener, const struct settings *settings,
                            void (*on_handshake)(int fd, const struct handshake *));
void handshake_listener_close();

/* Replies with `code`, logs `reason`, and closes `fd`. */
void handshake_listener_reject(int fd, enum handshake_code code, const char *reason);
