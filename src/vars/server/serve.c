/* The state machine that takes a connection's requests through their stages. */
#include "vars/server/serve.h"

#include "base/error.h"
#include "base/log.h"
#include "net/address.h"
#include "os/socket.h"
#include "vars/server/dispatch.h"

#include <errno.h>
#include <utlist.h>

/* A waiting connection is not read, so it is polled for a disconnect at this interval. */
constexpr double DISCONNECT_POLL_SECONDS = 0.1;
constexpr double HELLO_TIMEOUT_SECONDS = 10;
constexpr size_t HELLO_SIZE_MAX = KIB(1);
enum { STAGES_PER_CALLBACK = 64 }; /* so that one busy client does not starve the others */

static void end_request(struct connection *connection)
{
    codec_clear(&request_schema, &connection->request);
    block_release(&connection->payload);
    change_discard(connection->change);
    connection->change = nullptr;
    block_release(&connection->reply_payload);
    buffer_clear(&connection->reply_header);
    connection->reply_payload_size = 0;
    connection->stage = STAGE_READ_HEADER;
}

static void close_connection(struct connection *connection)
{
    ev_io_stop(event_loop, &connection->socket_watcher);
    ev_timer_stop(event_loop, &connection->timer);
    frame_reader_close(&connection->reader);
    end_request(connection);
    block_release(&connection->payload_cache);
    block_release(&connection->reply_payload_cache);
    shared_memory_unmap(&connection->shared_memory);
    DL_DELETE(connection->shard->connections, connection);
    job_remove_connection(connection);
    free((char *)connection->hello.label);
    free(connection);
}

static enum io_status log_protocol_error(const struct connection *connection)
{
    union address peer = get_peer_address(connection->reader.fd);
    log_warning("dropped %s: %s", address_format(&peer).text, get_error_message());
    return IO_FAILED;
}

/* Replies with the current error message. The request's payload is still read, and discarded. */
static void reject_request(struct connection *connection)
{
    block_release(&connection->payload);
    block_release(&connection->reply_payload);
    connection->reply_payload_size = 0;
    connection->handler = nullptr;
    shard_send_reply(connection, (struct reply){.error = get_error_message()});
}

static enum io_status read_header(struct connection *connection)
{
    struct request *request = &connection->request;
    json_auto_t *header = nullptr;
    enum io_status status = frame_reader_read_header(
        &connection->reader, connection->has_hello ? VARS_HEADER_MAX : HELLO_SIZE_MAX, &header);
    if (status != IO_DONE)
        return status == IO_BLOCKED || connection->reader.is_disconnected
                   ? status
                   : log_protocol_error(connection);
    bool is_valid = codec_decode(&request_schema, header, request) == 0;
    connection->payload_size = (uint64_t)request->payload_size;
    if (connection->payload_size > VARS_PAYLOAD_MAX) {
        set_error("payload size %jd is outside the limits of 0 to %ju bytes",
                  (intmax_t)request->payload_size, (uintmax_t)VARS_PAYLOAD_MAX);
        return log_protocol_error(connection);
    }
    connection->shared_payload =
        connection_get_shared_range(connection, request->payload_offset, connection->payload_size);
    request->step = MIN(request->step, INT64_MAX / 2); /* so that incrementing it cannot overflow */
    if (!connection->has_hello)
        connection->clock_offset = get_monotonic_seconds() - request->hello.clock;
    if (!is_valid)
        reject_request(connection);
    connection->stage = is_valid ? STAGE_WAIT : STAGE_READ_PAYLOAD;
    return IO_DONE;
}

static enum io_status try_start_request(struct connection *connection)
{
    enum readiness readiness = prepare_request(connection);
    if (readiness == REQUEST_WAITING) {
        double remaining_seconds =
            connection->request.deadline + connection->clock_offset - get_monotonic_seconds();
        if (is_peer_closed(connection->reader.fd))
            return IO_FAILED;
        if (remaining_seconds > 0) {
            timer_arm(&connection->timer, MIN(remaining_seconds, DISCONNECT_POLL_SECONDS));
            return IO_BLOCKED;
        }
        expire_request(connection);
    }
    if (readiness != REQUEST_READY)
        reject_request(connection);
    ev_timer_stop(event_loop, &connection->timer);
    connection->stage = STAGE_READ_PAYLOAD;
    return IO_DONE;
}

static enum io_status read_payload_and_execute(struct connection *connection)
{
    char *destination = connection->payload ? connection->payload->data : nullptr;
    if (!connection->shared_payload) {
        enum io_status status =
            frame_reader_read_payload(&connection->reader, destination, connection->payload_size);
        if (status != IO_DONE)
            return status;
    } else if (destination) {
        shared_memory_copy(destination, connection->shared_payload,
                           (size_t)connection->payload_size);
    }
    if (connection->handler && execute_request(connection) < 0)
        reject_request(connection);
    struct buffer *header = &connection->reply_header;
    if (buffer_size(header) == 0)
        shard_send_reply(connection, (struct reply){});
    connection->unwritten[0] = (struct iovec){buffer_data(header), buffer_size(header)};
    if (connection->reply_payload)
        connection->unwritten[1] =
            (struct iovec){connection->reply_payload->data, connection->reply_payload_size};
    connection->stage = STAGE_WRITE_REPLY;
    return IO_DONE;
}

static enum io_status write_reply(struct connection *connection)
{
    if (send_parts(connection->reader.fd, connection->unwritten, COUNT(connection->unwritten),
                   MSG_DONTWAIT) < 0)
        return errno == EAGAIN ? IO_BLOCKED : IO_FAILED;
    if (get_parts_size(connection->unwritten, COUNT(connection->unwritten)) > 0)
        return IO_BLOCKED;
    end_request(connection);
    if (!connection->has_hello)
        timer_arm(&connection->timer, HELLO_TIMEOUT_SECONDS);
    return IO_DONE;
}

static void run_stages(struct connection *connection)
{
    static enum io_status (*const stages[])(struct connection *) = {
        [STAGE_READ_HEADER] = read_header,
        [STAGE_WAIT] = try_start_request,
        [STAGE_READ_PAYLOAD] = read_payload_and_execute,
        [STAGE_WRITE_REPLY] = write_reply,
    };
    enum io_status status = IO_DONE;
    for (int stage_count = 0; status == IO_DONE; stage_count++) {
        if (stage_count >= STAGES_PER_CALLBACK && connection->stage == STAGE_READ_HEADER &&
            !frame_reader_has_buffered_input(&connection->reader))
            break;
        status = stages[connection->stage](connection);
    }
    if (status == IO_FAILED) {
        close_connection(connection);
        return;
    }
    io_watch(&connection->socket_watcher, connection->stage == STAGE_WAIT          ? 0
                                          : connection->stage == STAGE_WRITE_REPLY ? EV_WRITE
                                                                                   : EV_READ);
    loop_start_spinning();
}

static void on_socket_ready(struct ev_loop *, ev_io *watcher, int)
{
    run_stages(CONTAINER_OF(watcher, struct connection, socket_watcher));
}

static void on_timer(struct ev_loop *, ev_timer *timer, int)
{
    struct connection *connection = CONTAINER_OF(timer, struct connection, timer);
    if (connection->stage == STAGE_WAIT)
        run_stages(connection);
    else if (!connection->has_hello)
        close_connection(connection);
}

void shard_serve_connection(struct shard *shard, int fd)
{
    struct connection *connection = NEW(struct connection);
    connection->shard = shard;
    connection->reader.fd = fd;
    DL_APPEND(shard->connections, connection);
    ev_io_init(&connection->socket_watcher, on_socket_ready, fd, EV_READ);
    ev_io_start(event_loop, &connection->socket_watcher);
    ev_init(&connection->timer, on_timer);
    timer_arm(&connection->timer, HELLO_TIMEOUT_SECONDS);
}
