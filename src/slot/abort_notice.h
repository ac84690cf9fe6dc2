/*
 * Sends a client the error that ended its session. An immediate close would reset the connection
 * and discard the error, so the socket lingers, and each further request gets the same exception.
 * A tuner's clean-up requests then cannot replace the cause with a broken pipe.
 */
#pragma once

#include "protocol/tvm/dialect.h"

/*
 * Takes ownership of `client_fd`, and first sends `unsent` unless that is nullptr. Those bytes must
 * end at a packet boundary, unless `text` is nullptr: then the client gets them and nothing more.
 */
void abort_notice_send(int client_fd, struct buffer *unsent, enum dialect dialect, const char *text,
                       const char *session_id);
