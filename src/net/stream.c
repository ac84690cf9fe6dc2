/* Reads and writes a socket's buffers as the loop finds it ready. */
#include "net/stream.h"

#include "base/error.h"
#include "os/socket.h"

#include <errno.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "integers are sent in host byte order");

void stream_close(struct stream *stream)
{
    if (!stream_is_open(stream))
        return;
    if (stream->closed_by_handler)
        *stream->closed_by_handler = true;
    ev_io_stop(event_loop, &stream->reader);
    ev_io_stop(event_loop, &stream->writer);
    close(stream_get_fd(stream));
    buffer_clear(&stream->input);
    buffer_clear(&stream->output);
    *stream = (struct stream){};
}

static void end_stream(struct stream *stream, const char *error)
{
    const struct stream_handlers *handlers = stream->handlers;
    stream_close(stream);
    handlers->on_close(stream, error);
}

static bool is_backlog_full(const struct stream *stream)
{
    return buffer_size(&stream->output) >= STREAM_BACKLOG_MAX;
}

static void send_queued(struct stream *stream)
{
    struct buffer *output = &stream->output;
    if (buffer_size(output) > 0) {
        ssize_t sent = send(stream_get_fd(stream), buffer_data(output), buffer_size(output),
                            MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent >= 0)
            buffer_consume(output, (size_t)sent);
        else if (errno != EAGAIN)
            buffer_clear(output); /* the next read reports the same error */
    }
    if (buffer_size(output) > 0)
        ev_io_start(event_loop, &stream->writer);
    else
        ev_io_stop(event_loop, &stream->writer);
}

static void deliver_messages(struct stream *stream)
{
    /* The handler's message must outlive a close from within the handler. */
    struct buffer input = stream->input;
    bool closed = false;
    ssize_t consumed = 1;
    stream->input = (struct buffer){};
    stream->closed_by_handler = &closed;
    while (!closed && consumed > 0 && buffer_size(&input) > 0 && !is_backlog_full(stream)) {
        consumed = stream->handlers->on_data(stream, buffer_data(&input), buffer_size(&input));
        if (consumed > 0)
            buffer_consume(&input, (size_t)consumed);
    }
    if (closed) {
        buffer_clear(&input);
        return;
    }
    stream->closed_by_handler = nullptr;
    stream->input = input;
    if (is_backlog_full(stream)) {
        ev_io_stop(event_loop, &stream->reader);
        ev_io_start(event_loop, &stream->writer);
    } else {
        if (consumed == 0 && buffer_size(&stream->output) == 0)
            send_quick_ack(stream_get_fd(stream));
        send_queued(stream);
    }
    if (consumed < 0)
        end_stream(stream, get_error_message());
}

static void on_readable(struct ev_loop *, ev_io *watcher, int)
{
    struct stream *stream = CONTAINER_OF(watcher, struct stream, reader);
    char block[KIB(16)];
    ssize_t size = recv(watcher->fd, block, sizeof block, MSG_DONTWAIT);
    if (size > 0) {
        buffer_append(&stream->input, block, (size_t)size);
        deliver_messages(stream);
    } else if (size == 0 || errno == ECONNRESET) {
        end_stream(stream, buffer_size(&stream->input) ? "the connection closed within a message"
                                                       : nullptr);
    } else if (errno != EAGAIN) {
        end_stream(stream, strerror(errno));
    }
}

static void on_writable(struct ev_loop *loop, ev_io *watcher, int)
{
    struct stream *stream = CONTAINER_OF(watcher, struct stream, writer);
    send_queued(stream);
    if (!ev_is_active(&stream->reader) && !is_backlog_full(stream)) {
        ev_io_start(loop, &stream->reader);
        deliver_messages(stream);
    }
}

void stream_open(struct stream *stream, int fd, const struct stream_handlers *handlers)
{
    *stream = (struct stream){.handlers = handlers};
    ev_io_init(&stream->reader, on_readable, fd, EV_READ);
    ev_io_init(&stream->writer, on_writable, fd, EV_WRITE);
    ev_io_start(event_loop, &stream->reader);
}

void stream_queue(struct stream *stream, const void *data, size_t size)
{
    if (stream_is_open(stream))
        buffer_append(&stream->output, data, size);
}

void stream_flush(struct stream *stream)
{
    if (stream_is_open(stream) && !ev_is_active(&stream->writer))
        send_queued(stream);
}

void stream_queue_frame(struct stream *stream, const void *body, size_t size)
{
    stream_queue(stream, &(uint32_t){(uint32_t)size}, FRAME_HEADER_SIZE);
    stream_queue(stream, body, size);
}
