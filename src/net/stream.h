/* A buffered socket on the event loop. It never blocks, whatever the socket's own mode. */
#pragma once

#include "base/buffer.h"
#include "base/loop.h"
#include "net/frame.h"

struct stream;

struct stream_handlers {
    /* Consumes one message. Returns its size, 0 if it is incomplete, or -1 to fail the stream. */
    ssize_t (*on_data)(struct stream *, const char *data, size_t size);
    /* The stream is already closed. `error` is nullptr if the peer closed between messages. */
    void (*on_close)(struct stream *, const char *error);
};

/* Either handler may close or free the stream. No other function here calls a handler. */
struct stream {
    const struct stream_handlers *handlers; /* nullptr while closed */
    ev_io reader, writer;
    struct buffer input, output;
    bool *closed_by_handler; /* set while on_data runs */
};

/* While this much output is unsent, no input is read. */
constexpr size_t STREAM_BACKLOG_MAX = MIB(1);

void stream_open(struct stream *stream, int fd, const struct stream_handlers *handlers);
void stream_close(struct stream *stream);

static inline bool stream_is_open(const struct stream *stream)
{
    return stream->handlers;
}

static inline int stream_get_fd(const struct stream *stream)
{
    return stream->reader.fd;
}

/*
 * Queued bytes are sent together: by stream_flush(), or once on_data has consumed the input. A
 * failed write is reported later, by on_close. A closed stream ignores these calls.
 */
void stream_queue(struct stream *stream, const void *data, size_t size);
void stream_flush(struct stream *stream);

void stream_queue_frame(struct stream *stream, const void *body, size_t size);
