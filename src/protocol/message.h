/* The project's own messages: msgpack maps on the wire, Jansson values in memory. */
#pragma once

#include "base/buffer.h"

#include <jansson.h>

constexpr size_t MESSAGE_MAX = MIB(256); /* the status of a tracker that is at its limits fits */

/* Appends its 32-bit size and then its bytes. Takes ownership of `message`. */
void message_frame(json_t *message, struct buffer *bytes);
/* The same for the library: it borrows the message, and fails if out of memory. */
int message_try_frame(const json_t *message, struct buffer *bytes);
json_t *message_decode(const char *data, size_t size);

/*
 * Blocking exchange of one framed message, and with it one descriptor unless that is -1 or nullptr.
 * message_send() takes ownership of `message`.
 */
int message_send(int socket, json_t *message, int passed_fd);
json_t *message_receive(int socket, int *passed_fd);
