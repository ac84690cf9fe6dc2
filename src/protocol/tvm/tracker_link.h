/* The tracker protocol's framing, and the client's side of a connection. */
#pragma once

#include "net/dial.h"
#include "net/stream.h"
#include "protocol/tvm/tracker_message.h"

/* Takes ownership of `message`. */
void tracker_queue_message(struct stream *stream, json_t *message);

struct tracker_link {
    /* Each may close the link. */
    void (*on_open)(struct tracker_link *);
    void (*on_reply)(struct tracker_link *, json_t *reply);
    void (*on_lost)(
        struct tracker_link *); /* already closed; get_error_message() names address and cause */

    struct endpoint tracker;
    double timeout;
    struct dial dial;
    struct stream stream;
    ev_timer deadline;
    unsigned pending_reply_count; /* during on_reply, without the current one */
    bool is_open;
};

/* The handlers, `tracker` and `timeout` must be set. */
void tracker_link_open(struct tracker_link *link);
void tracker_link_close(struct tracker_link *link);
/* Takes ownership of `request`, which tracker_link_flush() sends. */
void tracker_link_queue_request(struct tracker_link *link, json_t *request);
void tracker_link_flush(struct tracker_link *link);
