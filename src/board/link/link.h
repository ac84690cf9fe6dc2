/*
 * The connection between a server on the host and its agent on a board, over the standard streams
 * of the login command. It multiplexes control messages and two byte channels. Each channel has
 * credit-based flow control, so a stalled consumer blocks neither the messages nor the other one.
 */
#pragma once

#include "base/loop.h"
#include "board/link/messages.h"

constexpr size_t LINK_BLOCK_MAX = KIB(256);

enum link_channel {
    LINK_DATA,   /* a session's packets, or a file */
    LINK_OUTPUT, /* what workers print, from the agent to the host */
    LINK_CHANNEL_COUNT,
};

struct link_handlers {
    /* Each byte must eventually be passed to link_acknowledge(). */
    void (*on_data)(enum link_channel channel, const char *data, size_t size);
    int (*on_message)(const struct link_message *message); /* a failure closes the link */
    void (*on_writable)();                                 /* link_get_capacity() may have grown */
    void (*on_lost)(); /* the link is already closed, and the error message says why */
};

/* Takes ownership of both descriptors. `preamble` is sent first, without a frame. */
void link_open(int input_fd, int output_fd, const void *preamble, size_t preamble_size,
               const struct link_handlers *handlers);
/* First sends what it can without blocking. */
void link_close();
bool link_is_open();
/* Raises the timeout for a silent peer from 6 s to 60 s, while it may be blocked on its disk. */
void link_extend_timeout(bool is_extended);

/* Queues a message. Queued frames are written together, before the event loop next blocks. */
void link_send_message(const struct link_message *message);
void link_flush();
/* Delays later messages, but not data, until link_release_messages(). */
void link_hold_messages();
void link_release_messages();

/* How many bytes a channel may send now. Exceeding it by up to 4 MiB only delays messages. */
size_t link_get_capacity(enum link_channel channel);
/* Both take at most LINK_BLOCK_MAX bytes. The first writes at once, and the second only queues. */
void link_send_data(enum link_channel channel, const char *data, size_t size);
void link_queue_data(enum link_channel channel, const char *data, size_t size);
/* Reports that `size` received bytes have been consumed. */
void link_acknowledge(enum link_channel channel, size_t size);
