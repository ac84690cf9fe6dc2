/* Keeps the connections of aborted sessions open, and answers their requests with the error. */
#include "slot/abort_notice.h"

#include "net/stream.h"

#include <sys/socket.h>
#include <utlist.h>

enum { LINGERING_MAX = 64 }; /* beyond this, the oldest is closed */
constexpr double LINGER_SECONDS = 1;
constexpr double FLUSH_POLL_SECONDS = 0.1;

struct lingering_connection {
    struct stream stream;
    ev_timer shutdown_timer;
    enum dialect dialect;
    char *text, *session_id;
    bool has_sent_error, is_shut_down;
    struct lingering_connection *prev, *next;
};

static struct lingering_connection *connections;
static size_t connection_count;

static void close_connection(struct lingering_connection *connection)
{
    stream_close(&connection->stream);
    ev_timer_stop(event_loop, &connection->shutdown_timer);
    DL_DELETE(connections, connection);
    connection_count--;
    free(connection->text);
    free(connection->session_id);
    free(connection);
}

static void send_packet(struct lingering_connection *connection, struct buffer *packet)
{
    stream_queue(&connection->stream, buffer_data(packet), buffer_size(packet));
    stream_flush(&connection->stream);
    buffer_clear(packet);
}

/*
 * The worker may have died within a request, so packets cannot be counted. But surplus
 * exceptions only answer later requests, so one for each read is enough and never wrong.
 */
static void send_error(struct lingering_connection *connection)
{
    if (!connection->text || connection->is_shut_down ||
        (connection->has_sent_error && buffer_size(&connection->stream.output) > 0))
        return;
    struct buffer packet = {};
    append_exception_reply(connection->dialect, connection->text, connection->session_id, &packet);
    send_packet(connection, &packet);
    connection->has_sent_error = true;
    timer_arm(&connection->shutdown_timer, LINGER_SECONDS);
}

/* Replaces on_data() until the client has revealed its dialect. */
static ssize_t detect_dialect(struct lingering_connection *connection, const char *data,
                              size_t size)
{
    struct packet_header header;
    if (size < sizeof header)
        return 0;
    memcpy(&header, data, sizeof header);
    size_t sample_size = (size_t)MIN(header.length - sizeof header.code, DIALECT_PREFIX_SIZE);
    if (size < sizeof header + sample_size)
        return 0;
    connection->dialect = dialect_detect(header.code, data + sizeof header, sample_size);
    if (connection->dialect != DIALECT_UNKNOWN) {
        send_error(connection);
        return (ssize_t)size;
    }
    struct buffer packet = {};
    append_neutral_reply(header.code, &packet);
    send_packet(connection, &packet);
    return (ssize_t)(sizeof header + sample_size);
}

static ssize_t on_data(struct stream *stream, const char *data, size_t size)
{
    static const struct packet_header shutdown_request = {sizeof(int32_t), CODE_SHUTDOWN};
    struct lingering_connection *connection =
        CONTAINER_OF(stream, struct lingering_connection, stream);
    if (size == sizeof shutdown_request && memcmp(data, &shutdown_request, size) == 0)
        return (ssize_t)size;
    if (connection->text && connection->dialect == DIALECT_UNKNOWN)
        return detect_dialect(connection, data, size);
    send_error(connection);
    return (ssize_t)size;
}

static void on_close(struct stream *stream, const char *)
{
    close_connection(CONTAINER_OF(stream, struct lingering_connection, stream));
}

static void on_shutdown_timer(struct ev_loop *, ev_timer *timer, int)
{
    struct lingering_connection *connection =
        CONTAINER_OF(timer, struct lingering_connection, shutdown_timer);
    if (buffer_size(&connection->stream.output) > 0) {
        timer_arm(timer, FLUSH_POLL_SECONDS);
        return;
    }
    connection->is_shut_down = true;
    shutdown(stream_get_fd(&connection->stream), SHUT_WR);
}

void abort_notice_send(int client_fd, struct buffer *unsent, enum dialect dialect, const char *text,
                       const char *session_id)
{
    static const struct stream_handlers handlers = {on_data, on_close};
    if (connection_count == LINGERING_MAX)
        close_connection(connections);
    struct lingering_connection *connection = NEW(struct lingering_connection);
    *connection = (struct lingering_connection){.dialect = dialect,
                                                .text = text ? copy_string(text) : nullptr,
                                                .session_id = copy_string(session_id)};
    DL_APPEND(connections, connection);
    connection_count++;
    ev_init(&connection->shutdown_timer, on_shutdown_timer);
    stream_open(&connection->stream, client_fd, &handlers);
    if (unsent)
        send_packet(connection, unsent);
    if (!text)
        on_shutdown_timer(event_loop, &connection->shutdown_timer, EV_TIMER);
    else if (dialect != DIALECT_UNKNOWN)
        send_error(connection);
}
