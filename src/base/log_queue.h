/* Writes another process's output to the log without blocking, and buffers it meanwhile. */
#pragma once

#include "base/buffer.h"
#include "base/loop.h"

/* A zero-initialised queue is empty. */
struct log_queue {
    /* Optional. `size` more bytes have left the queue. */
    void (*on_written)(struct log_queue *queue, size_t size);
    struct buffer pending;
    ev_io log_writable;
};

/* Lines that would grow the queue beyond 8 MiB are dropped, and counted in the log. */
void log_queue_append(struct log_queue *queue, const char *data, size_t size);
/* Whether the queue is waiting for the log's reader. */
bool log_queue_is_blocked(const struct log_queue *queue);
