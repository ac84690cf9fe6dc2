/* Connects one socket or file at a time to the link's data channel. */
#pragma once

#include "base/buffer.h"

/* All members are optional. */
struct tunnel_options {
    /* Receives each block that was read, and returns whether to send it over the link. */
    bool (*on_read)(const char *data, size_t size);
    /* Input has ended. `is_truncated` if the peer closed and its buffered input was discarded. */
    void (*on_end)(bool is_truncated);
    /* Buffer input while the link is slow, since a peer's close is seen only behind its data. */
    bool reads_ahead;
};

struct tunnel_status {
    double last_transfer_time; /* of the last byte in either direction */
    bool has_buffered_input;   /* waiting for the link */
    bool has_unsent_output;    /* waiting for the peer to read */
};

/* Takes ownership of the descriptor. */
void tunnel_open(int fd, const struct tunnel_options *options);
bool tunnel_is_open();
struct tunnel_status tunnel_get_status();

/* For the link's on_data handler. A closed tunnel discards the bytes. */
void tunnel_write(const char *data, size_t size);
/* For the link's on_writable handler. */
void tunnel_resume();
/* Writes a few bytes that did not come from the link. Returns false if that would have to wait. */
bool tunnel_inject(const char *data, size_t size);
/* Shuts the socket down for writing, once all output has been written. */
void tunnel_end_output();
/* Stops reading, and discards buffered input. */
void tunnel_stop_input();

/*
 * Sends all that the socket holds, even without credit, and returns true. If that exceeds
 * `size_limit`, sends nothing. The peer must have stopped writing.
 */
bool tunnel_drain(size_t size_limit);
/* Returns the descriptor, or -1. Unless `unsent` is nullptr, it receives the unwritten output. */
int tunnel_close(struct buffer *unsent);
