/* Forwards between wslay's frames and a TCP socket. */
#include "roles/proxy/bridge.h"

#include "base/buffer.h"
#include "base/lazy.h"
#include "net/dial.h"
#include "os/socket.h"

#include <errno.h>
#include <wslay/wslay.h>

constexpr size_t BLOCK_SIZE = KIB(128);
constexpr double CONNECT_TIMEOUT_SECONDS = 5;

#define FUNCTIONS(X)                                                                               \
    X(wslay_event_context_server_init)                                                             \
    X(wslay_event_context_free)                                                                    \
    X(wslay_event_config_set_no_buffering)                                                         \
    X(wslay_event_config_set_max_recv_msg_length)                                                  \
    X(wslay_event_recv)                                                                            \
    X(wslay_event_send)                                                                            \
    X(wslay_event_queue_msg)                                                                       \
    X(wslay_event_queue_close)                                                                     \
    X(wslay_event_want_read)                                                                       \
    X(wslay_event_want_write)                                                                      \
    X(wslay_event_set_error)
LAZY_LIBRARY(wslay, "libwslay.so.1", FUNCTIONS)

struct bridge {
    wslay_event_context_ptr context;
    void *handle;
    struct dial dial;
    ev_io web, tcp;
    struct buffer frames;  /* from the web side, for wslay, which reads only 4 KiB at a time */
    struct buffer payload; /* for the TCP side */
    bool in_data_frame, web_ended, tcp_ended;
};

int bridge_load_library()
{
    return wslay_open();
}

static ssize_t set_callback_error(struct bridge *bridge, bool would_block)
{
    wslay.wslay_event_set_error(bridge->context,
                                would_block ? WSLAY_ERR_WOULDBLOCK : WSLAY_ERR_CALLBACK_FAILURE);
    return -1;
}

static ssize_t read_frames(wslay_event_context_ptr, uint8_t *data, size_t size, int,
                           void *user_data)
{
    struct bridge *bridge = user_data;
    size = MIN(size, buffer_size(&bridge->frames));
    if (size == 0)
        return set_callback_error(bridge, true);
    memcpy(data, buffer_data(&bridge->frames), size);
    buffer_consume(&bridge->frames, size);
    return (ssize_t)size;
}

static ssize_t send_frames(wslay_event_context_ptr, const uint8_t *data, size_t size, int flags,
                           void *user_data)
{
    struct bridge *bridge = user_data;
    ssize_t sent = send(bridge->web.fd, data, size,
                        MSG_DONTWAIT | MSG_NOSIGNAL | (flags & WSLAY_MSG_MORE ? SEND_MORE : 0));
    return sent < 0 ? set_callback_error(bridge, errno == EAGAIN) : sent;
}

static void on_frame(wslay_event_context_ptr,
                     const struct wslay_event_on_frame_recv_start_arg *frame, void *user_data)
{
    ((struct bridge *)user_data)->in_data_frame = !wslay_is_ctrl_frame(frame->opcode);
}

static void on_chunk(wslay_event_context_ptr,
                     const struct wslay_event_on_frame_recv_chunk_arg *chunk, void *user_data)
{
    struct bridge *bridge = user_data;
    if (bridge->in_data_frame)
        buffer_append(&bridge->payload, chunk->data, chunk->data_length);
}

static void close_bridge(struct bridge *bridge)
{
    ev_io_stop(event_loop, &bridge->web);
    ev_io_stop(event_loop, &bridge->tcp);
    if (bridge->tcp.fd >= 0)
        close(bridge->tcp.fd);
    http_upgrade_close(bridge->handle);
    wslay.wslay_event_context_free(bridge->context);
    buffer_clear(&bridge->frames);
    buffer_clear(&bridge->payload);
    free(bridge);
}

/* Returns how much was read, and sets *ended at the end of the stream. */
static size_t receive_block(int fd, char block[BLOCK_SIZE], bool *ended)
{
    ssize_t bytes_read = recv(fd, block, BLOCK_SIZE, MSG_DONTWAIT);
    *ended = bytes_read == 0 || (bytes_read < 0 && errno != EAGAIN);
    if (bytes_read > 0)
        send_quick_ack(fd);
    return (size_t)MAX(bytes_read, 0);
}

static void forward_to_tcp(struct bridge *bridge, char *block, bool readable)
{
    struct buffer *payload = &bridge->payload;
    if (readable)
        buffer_append(&bridge->frames, block,
                      receive_block(bridge->web.fd, block, &bridge->web_ended));
    if (buffer_size(&bridge->frames) > 0 && (wslay.wslay_event_recv(bridge->context) < 0 ||
                                             !wslay.wslay_event_want_read(bridge->context)))
        bridge->web_ended = true;
    if (buffer_size(payload) == 0)
        return;
    ssize_t sent = send(bridge->tcp.fd, buffer_data(payload), buffer_size(payload),
                        MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0 || errno != EAGAIN)
        buffer_consume(payload, sent < 0 ? buffer_size(payload) : (size_t)sent);
}

static int forward_to_web(struct bridge *bridge, char *block, bool readable)
{
    size_t size = readable ? receive_block(bridge->tcp.fd, block, &bridge->tcp_ended) : 0;
    struct wslay_event_msg message = {WSLAY_BINARY_FRAME, (const uint8_t *)block, size};
    if (size > 0)
        wslay.wslay_event_queue_msg(bridge->context, &message);
    else if (readable && bridge->tcp_ended)
        wslay.wslay_event_queue_close(bridge->context, WSLAY_CODE_NORMAL_CLOSURE, nullptr, 0);
    return wslay.wslay_event_send(bridge->context);
}

static void set_events(ev_io *watcher, bool reading, bool writing)
{
    io_watch(watcher, (reading ? EV_READ : 0) | (writing ? EV_WRITE : 0));
}

/* A side is read only while the other has accepted all earlier data. */
static void on_ready(struct ev_loop *, ev_io *watcher, int events)
{
    static char block[BLOCK_SIZE];
    struct bridge *bridge = watcher->data;
    forward_to_tcp(bridge, block, watcher == &bridge->web && events & EV_READ);
    bool has_failed =
        forward_to_web(bridge, block, watcher == &bridge->tcp && events & EV_READ) < 0;
    bool has_web_output = wslay.wslay_event_want_write(bridge->context);
    bool has_tcp_output = buffer_size(&bridge->payload) > 0;
    if (has_failed || (bridge->web_ended && !has_tcp_output) ||
        (bridge->tcp_ended && !has_web_output)) {
        close_bridge(bridge);
        return;
    }
    /* Reading while writes are blocked would queue an unbounded number of pongs. */
    set_events(&bridge->web, !has_tcp_output && !has_web_output && !bridge->web_ended,
               has_web_output);
    set_events(&bridge->tcp, !has_web_output && !bridge->tcp_ended, has_tcp_output);
}

static void on_connected(struct dial *dial, int fd)
{
    struct bridge *bridge = CONTAINER_OF(dial, struct bridge, dial);
    ev_io_set(&bridge->tcp, fd, 0);
    if (fd < 0) {
        close_bridge(bridge);
        return;
    }
    configure_connection(fd, 0);
    on_ready(event_loop, &bridge->tcp, 0);
}

void bridge_start(const struct http_upgrade *web, const struct endpoint *destination)
{
    static const struct wslay_event_callbacks callbacks = {read_frames, send_frames, nullptr,
                                                           on_frame, on_chunk};
    struct bridge *bridge = NEW(struct bridge);
    wslay.wslay_event_context_server_init(&bridge->context, &callbacks, bridge);
    wslay.wslay_event_config_set_no_buffering(check_allocation(bridge->context), true);
    wslay.wslay_event_config_set_max_recv_msg_length(bridge->context, INT64_MAX);
    bridge->handle = web->handle;
    buffer_append(&bridge->frames, web->buffered_data, web->buffered_size);
    ev_io_init(&bridge->web, on_ready, web->fd, 0);
    ev_init(&bridge->tcp, on_ready);
    bridge->web.data = bridge->tcp.data = bridge;
    dial_start(&bridge->dial, destination, CONNECT_TIMEOUT_SECONDS, on_connected);
}
