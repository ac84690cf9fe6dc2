/* Sends only while the link has capacity, and acknowledges only bytes that have been written. */
#include "board/link/tunnel.h"

#include "board/link/link.h"
#include "os/socket.h"

#include <errno.h>
#include <fcntl.h>

constexpr size_t READ_AHEAD_MAX = MIB(256);
/* A link that carries this much in RATE_CHECK_SECONDS empties the socket buffers soon enough. */
constexpr size_t FAST_LINK_BYTES = MIB(4);
constexpr double RATE_CHECK_SECONDS = 0.25;
/* How long buffered input is still sent after the peer has closed. */
constexpr double LINGER_SECONDS = 0.5;

static struct tunnel {
    const struct tunnel_options *options; /* nullptr while closed */
    ev_io socket;
    double last_transfer_time;

    struct buffer unsent;
    size_t injected_size; /* of the start of `unsent`, which earns no credit */
    bool ends_output;

    bool has_input_ended;
    ev_timer rate_check, linger;
    size_t sent_since_check;
    char *ring; /* READ_AHEAD_MAX bytes while reading ahead, or nullptr */
    size_t ring_start, ring_size;
} tunnel;

bool tunnel_is_open()
{
    return tunnel.options;
}

struct tunnel_status tunnel_get_status()
{
    return (struct tunnel_status){tunnel.last_transfer_time, tunnel.ring_size > 0,
                                  buffer_size(&tunnel.unsent) > 0};
}

static void update_watchers()
{
    if (!tunnel_is_open())
        return;
    bool can_read =
        tunnel.ring ? tunnel.ring_size < READ_AHEAD_MAX : link_get_capacity(LINK_DATA) > 0;
    io_watch(&tunnel.socket, (can_read && !tunnel.has_input_ended ? EV_READ : 0) |
                                 (buffer_size(&tunnel.unsent) > 0 ? EV_WRITE : 0));
    if (tunnel.options->reads_ahead && !can_read && !tunnel.ring && !tunnel.has_input_ended &&
        !ev_is_active(&tunnel.rate_check)) {
        tunnel.sent_since_check = 0;
        timer_arm(&tunnel.rate_check, RATE_CHECK_SECONDS);
    }
}

static void acknowledge_output(size_t size)
{
    size_t injected_size = MIN(size, tunnel.injected_size);
    tunnel.injected_size -= injected_size;
    link_acknowledge(LINK_DATA, size - injected_size);
}

/* Returns the bytes written. After a connection error, all bytes count as written. */
static size_t write_to_socket(const char *data, size_t size)
{
    ssize_t sent = send(tunnel.socket.fd, data, size, MSG_NOSIGNAL);
    size_t written = sent >= 0 ? (size_t)sent : errno == EAGAIN ? 0 : size;
    if (written > 0)
        tunnel.last_transfer_time = get_monotonic_seconds();
    acknowledge_output(written);
    return written;
}

void tunnel_write(const char *data, size_t size)
{
    if (!tunnel_is_open()) {
        link_acknowledge(LINK_DATA, size);
        return;
    }
    size_t written = buffer_size(&tunnel.unsent) == 0 ? write_to_socket(data, size) : 0;
    buffer_append(&tunnel.unsent, data + written, size - written);
    update_watchers();
}

bool tunnel_inject(const char *data, size_t size)
{
    ssize_t sent =
        buffer_size(&tunnel.unsent) == 0 ? send(tunnel.socket.fd, data, size, MSG_NOSIGNAL) : -1;
    if (sent > 0 && (size_t)sent < size) {
        buffer_append(&tunnel.unsent, data + sent, size - (size_t)sent);
        tunnel.injected_size = buffer_size(&tunnel.unsent);
    }
    return sent > 0;
}

void tunnel_end_output()
{
    tunnel.ends_output = tunnel_is_open();
    if (tunnel.ends_output && buffer_size(&tunnel.unsent) == 0)
        shutdown(tunnel.socket.fd, SHUT_WR);
}

static void send_block(const char *data, size_t size)
{
    tunnel.last_transfer_time = get_monotonic_seconds();
    tunnel.sent_since_check += size;
    if (!tunnel.options->on_read || tunnel.options->on_read(data, size))
        link_send_data(LINK_DATA, data, size);
}

static size_t read_input(char *data, size_t size)
{
    ssize_t bytes_read = read(tunnel.socket.fd, data, size);
    tunnel.has_input_ended = bytes_read == 0 || (bytes_read < 0 && errno != EAGAIN);
    return (size_t)MAX(bytes_read, 0);
}

/* Returns whether there was any input. */
static bool forward_input(size_t size_limit)
{
    static char block[LINK_BLOCK_MAX];
    size_t size = read_input(block, MIN(size_limit, sizeof block));
    if (size > 0)
        send_block(block, size);
    return size > 0;
}

static void free_ring()
{
    free(tunnel.ring);
    tunnel.ring = nullptr;
    tunnel.ring_start = tunnel.ring_size = 0;
    ev_timer_stop(event_loop, &tunnel.rate_check);
    ev_timer_stop(event_loop, &tunnel.linger);
}

void tunnel_stop_input()
{
    free_ring();
    tunnel.has_input_ended = true;
    update_watchers();
}

static void end_input(bool is_truncated)
{
    tunnel_stop_input();
    if (tunnel.options->on_end)
        tunnel.options->on_end(is_truncated);
}

static void forward_ring()
{
    for (size_t capacity; tunnel.ring_size > 0 && (capacity = link_get_capacity(LINK_DATA)) > 0;) {
        size_t contiguous_size = MIN(tunnel.ring_size, READ_AHEAD_MAX - tunnel.ring_start);
        size_t size = MIN(contiguous_size, MIN(capacity, LINK_BLOCK_MAX));
        send_block(tunnel.ring + tunnel.ring_start, size);
        tunnel.ring_start = (tunnel.ring_start + size) % READ_AHEAD_MAX;
        tunnel.ring_size -= size;
    }
    if (tunnel.ring_size == 0 && tunnel.has_input_ended)
        end_input(false);
    else if (tunnel.ring_size == 0 && link_get_capacity(LINK_DATA) > 0)
        free_ring();
    else if (tunnel.has_input_ended && !ev_is_active(&tunnel.linger))
        timer_arm(&tunnel.linger, LINGER_SECONDS);
}

void tunnel_resume()
{
    if (tunnel.ring)
        forward_ring();
    update_watchers();
}

static void handle_readable()
{
    size_t capacity = link_get_capacity(LINK_DATA);
    if (tunnel.ring) {
        size_t end = (tunnel.ring_start + tunnel.ring_size) % READ_AHEAD_MAX;
        tunnel.ring_size +=
            read_input(tunnel.ring + end, READ_AHEAD_MAX - MAX(end, tunnel.ring_size));
    } else if (capacity > 0 && !forward_input(capacity) && tunnel.has_input_ended) {
        end_input(false);
    }
}

static void on_socket_event(struct ev_loop *, ev_io *, int events)
{
    struct buffer *unsent = &tunnel.unsent;
    if (events & EV_WRITE) {
        buffer_consume(unsent, write_to_socket(buffer_data(unsent), buffer_size(unsent)));
        if (tunnel.ends_output)
            tunnel_end_output();
    }
    if (events & EV_READ)
        handle_readable();
    tunnel_resume();
}

static void on_rate_check(struct ev_loop *, ev_timer *, int)
{
    /* Only the pages that are used take memory. If this fails, the check is repeated. */
    if (tunnel.sent_since_check < FAST_LINK_BYTES)
        tunnel.ring = malloc(READ_AHEAD_MAX);
    tunnel_resume();
}

static void on_linger_end(struct ev_loop *, ev_timer *, int)
{
    end_input(true);
}

void tunnel_open(int fd, const struct tunnel_options *options)
{
    tunnel = (struct tunnel){options, .last_transfer_time = get_monotonic_seconds()};
    fcntl(fd, F_SETFL, O_NONBLOCK);
    ev_io_init(&tunnel.socket, on_socket_event, fd, 0);
    ev_init(&tunnel.rate_check, on_rate_check);
    ev_init(&tunnel.linger, on_linger_end);
    update_watchers();
}

bool tunnel_drain(size_t size_limit)
{
    if (get_readable_size(tunnel.socket.fd) > size_limit)
        return false;
    while (forward_input(LINK_BLOCK_MAX))
        continue;
    return true;
}

int tunnel_close(struct buffer *unsent)
{
    if (!tunnel_is_open())
        return -1;
    int fd = tunnel.socket.fd;
    ev_io_stop(event_loop, &tunnel.socket);
    free_ring();
    acknowledge_output(buffer_size(&tunnel.unsent));
    if (unsent)
        *unsent = tunnel.unsent;
    else
        buffer_clear(&tunnel.unsent);
    tunnel = (struct tunnel){};
    return fd;
}
