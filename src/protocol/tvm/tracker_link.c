/* Connects to a tracker, and frames its JSON. */
#include "protocol/tvm/tracker_link.h"

#include "base/error.h"
#include "os/socket.h"

/* A new attempt reaches a recovered host sooner than TCP's exponential backoff would. */
constexpr double CONNECT_TIMEOUT_SECONDS_MAX = 2.5;

void tracker_queue_message(struct stream *stream, json_t *message)
{
    AUTO_FREE char *text =
        check_allocation(json_dumps(message, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)));
    stream_queue_frame(stream, text, strlen(text));
    json_decref(message);
}

void tracker_link_close(struct tracker_link *link)
{
    dial_cancel(&link->dial);
    stream_close(&link->stream);
    ev_timer_stop(event_loop, &link->deadline);
    link->is_open = false;
    link->pending_reply_count = 0;
}

static void fail_link(struct tracker_link *link, enum error_code code, const char *problem,
                      const char *detail)
{
    set_error_with_code(code, "%s %s%s%s",
                        endpoint_format(link->tracker.host, link->tracker.port).text, problem,
                        detail ? ": " : "", detail ? detail : "");
    tracker_link_close(link);
    link->on_lost(link);
}

static void on_deadline(struct ev_loop *, ev_timer *timer, int)
{
    struct tracker_link *link = CONTAINER_OF(timer, struct tracker_link, deadline);
    /* Reset the connection, so that unsent data cannot revive a stale offer after a partition. */
    setsockopt(stream_get_fd(&link->stream), SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
               sizeof(struct linger));
    fail_link(link, ERROR_TIMEOUT,
              link->is_open ? "did not reply in time" : "accepts connections but stays silent",
              nullptr);
}

static void on_close(struct stream *stream, const char *error)
{
    struct tracker_link *link = CONTAINER_OF(stream, struct tracker_link, stream);
    if (link->is_open)
        fail_link(link, ERROR_CONNECTION_CLOSED, "closed the connection", error);
    else
        fail_link(link, ERROR_CONNECTION_CLOSED,
                  "closed the connection without a handshake: either it is not a tracker, or this "
                  "peer is not "
                  "admitted (its log then names the --allow value to use)",
                  nullptr);
}

static ssize_t consume_magic(struct tracker_link *link, const char *data, size_t size)
{
    ssize_t consumed = tracker_parse_magic(data, size);
    if (consumed < 0)
        fail_link(link, ERROR_OTHER, "is not a tracker: its reply is in another protocol", nullptr);
    if (consumed <= 0)
        return 0;
    ev_timer_stop(event_loop, &link->deadline);
    link->is_open = true;
    link->on_open(link);
    return consumed;
}

static ssize_t on_data(struct stream *stream, const char *data, size_t size)
{
    struct tracker_link *link = CONTAINER_OF(stream, struct tracker_link, stream);
    if (!link->is_open)
        return consume_magic(link, data, size);
    json_auto_t *reply = nullptr;
    ssize_t consumed = tracker_parse_message(data, size, TRACKER_REPLY_SIZE_MAX, &reply);
    if (consumed <= 0)
        return consumed;
    if (link->pending_reply_count == 0)
        return fail("the tracker sent a reply without a request");
    if (--link->pending_reply_count == 0)
        ev_timer_stop(event_loop, &link->deadline);
    link->on_reply(link, reply);
    return consumed;
}

static void on_connected(struct dial *dial, int fd)
{
    static const struct stream_handlers handlers = {on_data, on_close};
    struct tracker_link *link = CONTAINER_OF(dial, struct tracker_link, dial);
    if (fd < 0) {
        fail_link(link, ERROR_UNREACHABLE, "cannot be reached", get_error_message());
        return;
    }
    configure_connection(fd, 0);
    stream_open(&link->stream, fd, &handlers);
    stream_queue(&link->stream, &(int32_t){TRACKER_MAGIC}, sizeof(int32_t));
    stream_flush(&link->stream);
    timer_arm(&link->deadline, link->timeout);
}

void tracker_link_open(struct tracker_link *link)
{
    ev_init(&link->deadline, on_deadline);
    dial_start(&link->dial, &link->tracker, MIN(link->timeout, CONNECT_TIMEOUT_SECONDS_MAX),
               on_connected);
}

void tracker_link_queue_request(struct tracker_link *link, json_t *request)
{
    tracker_queue_message(&link->stream, request);
    if (link->pending_reply_count++ == 0)
        timer_arm(&link->deadline, link->timeout);
}

void tracker_link_flush(struct tracker_link *link)
{
    stream_flush(&link->stream);
}
