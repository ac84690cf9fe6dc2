/* The requests that follow InitServer. */
#pragma once

#include "session/state.h"

/* Rejects a packet that exceeds the limit for its code, before any of its body is read. */
int check_request_size(int32_t code, uint64_t size);
/* Reads the current packet's body and sends the reply, or fails without sending one. */
int handle_request(struct session *session, int32_t code);
