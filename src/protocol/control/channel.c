/* Frames control messages on a stream. */
#include "protocol/control/channel.h"

#include "protocol/message.h"

#include <sys/socket.h>

static ssize_t on_data(struct stream *stream, const char *data, size_t size)
{
    struct channel *channel = CONTAINER_OF(stream, struct channel, stream);
    ssize_t frame = get_frame_size(data, size, MESSAGE_MAX);
    if (frame <= 0)
        return frame;
    json_t *value = message_decode(data + FRAME_HEADER_SIZE, (size_t)frame - FRAME_HEADER_SIZE);
    AUTO_CONTROL message = {};
    if (!value || control_decode(value, &message) < 0)
        return -1;
    channel->on_message(channel, &message);
    return frame;
}

static void on_stream_close(struct stream *stream, const char *)
{
    struct channel *channel = CONTAINER_OF(stream, struct channel, stream);
    if (channel->on_close)
        channel->on_close(channel);
}

void channel_open(struct channel *channel, int fd,
                  void (*on_message)(struct channel *, const struct control *),
                  void (*on_close)(struct channel *))
{
    static const struct stream_handlers handlers = {on_data, on_stream_close};
    channel->on_message = on_message;
    channel->on_close = on_close;
    stream_open(&channel->stream, fd, &handlers);
}

void channel_close(struct channel *channel)
{
    stream_close(&channel->stream);
}

void channel_send(struct channel *channel, const struct control *message)
{
    struct buffer body = {};
    message_frame(control_encode(message), &body);
    stream_queue(&channel->stream, buffer_data(&body), buffer_size(&body));
    stream_flush(&channel->stream);
    buffer_clear(&body);
}

void channel_finish(struct channel *channel)
{
    struct stream *stream = &channel->stream;
    if (stream_is_open(stream))
        shutdown(stream_get_fd(stream), SHUT_RDWR); /* a descendant may still hold the other end */
    while (stream_is_open(stream) && ev_is_active(&stream->reader))
        ev_invoke(event_loop, &stream->reader, EV_READ);
    channel_close(channel);
}
