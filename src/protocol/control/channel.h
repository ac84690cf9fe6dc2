/* Framed messages over a stream: between parent and child, and on the control socket. */
#pragma once

#include "net/stream.h"
#include "protocol/control/control.h"

struct channel {
    struct stream stream;
    /* Either may close or free the channel. The message is borrowed. */
    void (*on_message)(struct channel *, const struct control *message);
    void (*on_close)(struct channel *);
};

void channel_open(struct channel *channel, int fd,
                  void (*on_message)(struct channel *, const struct control *),
                  void (*on_close)(struct channel *));
void channel_close(struct channel *channel);
void channel_send(struct channel *channel, const struct control *message);
/* Handles the messages that the peer sent before it exited, and closes. No handler may free the
 * channel. */
void channel_finish(struct channel *channel);
