/* Framing, flow control and heartbeats. */
#include "board/link/link.h"

#include "base/error.h"
#include "board/link/window.h"
#include "os/socket.h"

#include <errno.h>
#include <fcntl.h>

constexpr size_t MESSAGE_SIZE_MAX = KIB(64);
constexpr double HEARTBEAT_SECONDS = 1.5;
constexpr double WRITE_BACKOFF_SECONDS = 0.0005;
constexpr double ROUND_TRIP_SECONDS_MAX = 1;
/* Count heartbeats, not elapsed time, so that a stall of this process does not fail the link. */
enum { SILENT_HEARTBEATS_MAX = 4, EXTENDED_SILENT_HEARTBEATS_MAX = 40 };

/* The body of each type but the first and the last is one uint32_t. */
enum frame_type {
    FRAME_DATA,
    FRAME_CREDIT,           /* the bytes consumed since the last credit */
    FRAME_CREDIT_THRESHOLD, /* after how many consumed bytes the sender needs a credit */
    FRAME_PING,             /* the sender's time in milliseconds */
    FRAME_PONG,             /* the time of the ping that it answers */
    FRAME_MESSAGE,
};

struct frame_header {
    uint32_t type : 7, channel : 1, size : 24;
};

struct channel_state {
    struct window window;
    size_t announced_threshold;

    size_t unconsumed_size, uncredited_size, credit_threshold;
};

static struct link_state {
    const struct link_handlers *handlers; /* nullptr while closed */
    ev_io reader, writer;
    ev_prepare before_poll;
    ev_timer heartbeat, write_backoff;
    int silent_heartbeats;
    bool has_received, is_timeout_extended;
    double round_trip_seconds; /* the minimum so far; 0 until it has been measured */

    struct buffer output, held_messages;
    bool holds_messages;
    struct channel_state channels[LINK_CHANNEL_COUNT];

    struct buffer partial_frame; /* a header and, unless it is FRAME_DATA, the body */
    enum link_channel data_channel;
    size_t data_remaining; /* of the FRAME_DATA being received */
} state;

bool link_is_open()
{
    return state.handlers;
}

void link_extend_timeout(bool is_extended)
{
    state.is_timeout_extended = is_extended;
}

static bool is_output_blocked()
{
    return ev_is_active(&state.writer) || ev_is_active(&state.write_backoff);
}

/* A full pipe becomes writable after each small read. A short backoff avoids most such wake-ups. */
static void schedule_write(bool has_written)
{
    bool has_output = buffer_size(&state.output) > 0;
    io_watch(&state.writer, has_output && !has_written ? EV_WRITE : 0);
    if (has_output && has_written)
        timer_arm(&state.write_backoff, WRITE_BACKOFF_SECONDS);
}

static void write_output()
{
    struct buffer *output = &state.output;
    ssize_t written =
        buffer_size(output) ? write(state.writer.fd, buffer_data(output), buffer_size(output)) : 0;
    if (written < 0 && errno != EAGAIN)
        buffer_clear(output); /* the reader reports the loss, after the peer's last messages */
    else if (written > 0)
        buffer_consume(output, (size_t)written);
    schedule_write(written > 0);
}

void link_flush()
{
    if (buffer_size(&state.output) > 0 && !is_output_blocked())
        write_output();
}

void link_close()
{
    if (!link_is_open())
        return;
    link_release_messages();
    write_output();
    ev_io_stop(event_loop, &state.reader);
    ev_io_stop(event_loop, &state.writer);
    ev_prepare_stop(event_loop, &state.before_poll);
    ev_timer_stop(event_loop, &state.heartbeat);
    ev_timer_stop(event_loop, &state.write_backoff);
    close(state.reader.fd);
    shutdown(state.writer.fd, SHUT_WR); /* other processes may hold the same socket */
    close(state.writer.fd);
    buffer_clear(&state.output);
    buffer_clear(&state.partial_frame);
    state = (struct link_state){};
}

static void report_loss()
{
    const struct link_handlers *handlers = state.handlers;
    link_close();
    if (handlers)
        handlers->on_lost();
}

static struct frame_header make_header(enum frame_type type, enum link_channel channel, size_t size)
{
    return (struct frame_header){type & 0x7f, channel & 1, size & 0xffffff};
}

static void queue_frame(enum frame_type type, enum link_channel channel, const void *body,
                        size_t size)
{
    if (!link_is_open())
        return;
    struct frame_header header = make_header(type, channel, size);
    struct buffer *queue =
        type == FRAME_MESSAGE && state.holds_messages ? &state.held_messages : &state.output;
    buffer_append(queue, &header, sizeof header);
    buffer_append(queue, body, size);
}

static void queue_number(enum frame_type type, enum link_channel channel, size_t number)
{
    queue_frame(type, channel, &(uint32_t){(uint32_t)number}, sizeof(uint32_t));
}

void link_send_message(const struct link_message *message)
{
    struct buffer encoded = {};
    link_message_encode(message, &encoded);
    queue_frame(FRAME_MESSAGE, LINK_DATA, buffer_data(&encoded) + sizeof(uint32_t),
                buffer_size(&encoded) - sizeof(uint32_t));
    buffer_clear(&encoded);
}

void link_hold_messages()
{
    state.holds_messages = true;
}

void link_release_messages()
{
    struct buffer *held = &state.held_messages;
    buffer_append(&state.output, buffer_data(held), buffer_size(held));
    buffer_clear(held);
    state.holds_messages = false;
}

size_t link_get_capacity(enum link_channel channel)
{
    return is_output_blocked() ? 0 : window_get_capacity(&state.channels[channel].window);
}

void link_send_data(enum link_channel channel, const char *data, size_t size)
{
    if (!link_is_open())
        return;
    struct frame_header header = make_header(FRAME_DATA, channel, size);
    struct iovec parts[] = {{buffer_data(&state.output), buffer_size(&state.output)},
                            {&header, sizeof header},
                            {(char *)data, size}};
    ssize_t written = writev(state.writer.fd, parts, COUNT(parts));
    size_t unaccounted = (size_t)MAX(written, 0);
    for (size_t i = 0; i < COUNT(parts); i++) {
        size_t offset = MIN(unaccounted, parts[i].iov_len);
        if (i == 0 && offset > 0)
            buffer_consume(&state.output, offset);
        else if (i > 0 && offset < parts[i].iov_len)
            buffer_append(&state.output, (char *)parts[i].iov_base + offset,
                          parts[i].iov_len - offset);
        unaccounted -= offset;
    }
    schedule_write(written > 0);
    window_record_send(&state.channels[channel].window, size, get_monotonic_seconds());
}

void link_queue_data(enum link_channel channel, const char *data, size_t size)
{
    queue_frame(FRAME_DATA, channel, data, size);
    window_record_send(&state.channels[channel].window, size, get_monotonic_seconds());
}

void link_acknowledge(enum link_channel channel, size_t size)
{
    struct channel_state *receiver = &state.channels[channel];
    size = MIN(size, receiver->unconsumed_size); /* the rest came over an earlier link */
    receiver->unconsumed_size -= size;
    receiver->uncredited_size += size;
    if (receiver->uncredited_size < receiver->credit_threshold)
        return;
    queue_number(FRAME_CREDIT, channel, receiver->uncredited_size);
    receiver->uncredited_size = 0;
}

static void handle_credit(enum link_channel channel, size_t size)
{
    struct channel_state *sender = &state.channels[channel];
    window_record_credit(&sender->window, size, get_monotonic_seconds(), state.round_trip_seconds);
    size_t threshold = window_get_credit_threshold(&sender->window);
    if (threshold != sender->announced_threshold)
        queue_number(FRAME_CREDIT_THRESHOLD, channel, threshold);
    sender->announced_threshold = threshold;
    state.handlers->on_writable();
}

static uint32_t get_timestamp_ms()
{
    return (uint32_t)(uint64_t)(get_monotonic_seconds() * 1e3);
}

static void handle_pong(uint32_t ping_timestamp_ms)
{
    double seconds = MAX(get_timestamp_ms() - ping_timestamp_ms, 1) / 1e3;
    if (state.round_trip_seconds == 0 || seconds < state.round_trip_seconds)
        state.round_trip_seconds = MIN(seconds, ROUND_TRIP_SECONDS_MAX);
}

static int begin_data_frame(enum link_channel channel, size_t size)
{
    size_t unconsumed_size = state.channels[channel].unconsumed_size += size;
    state.data_channel = channel;
    state.data_remaining = size;
    return unconsumed_size > 2 * WINDOW_MAX
               ? fail("the peer has sent %zu bytes on the link without credit", unconsumed_size)
               : 0;
}

static int handle_frame(struct frame_header header, const char *body)
{
    if (header.type == FRAME_DATA)
        return begin_data_frame(header.channel, header.size);
    if (header.type == FRAME_MESSAGE) {
        struct link_message message;
        json_auto_t *storage = link_message_decode(body, header.size, &message);
        return storage ? state.handlers->on_message(&message) : -1;
    }
    uint32_t number;
    memcpy(&number, body, sizeof number);
    if (header.type == FRAME_CREDIT) {
        handle_credit(header.channel, number);
    } else if (header.type == FRAME_CREDIT_THRESHOLD) {
        state.channels[header.channel].credit_threshold = MAX(number, 1);
        link_acknowledge(header.channel, 0);
    } else if (header.type == FRAME_PING) {
        queue_number(FRAME_PONG, LINK_DATA, number);
    } else {
        handle_pong(number);
    }
    return 0;
}

static bool is_valid_header(struct frame_header header)
{
    return header.type == FRAME_DATA ? header.size <= LINK_BLOCK_MAX
           : header.type == FRAME_MESSAGE
               ? header.size <= MESSAGE_SIZE_MAX
               : header.type < FRAME_MESSAGE && header.size == sizeof(uint32_t);
}

/* Returns how many of the bytes it consumed. */
static ssize_t parse_input(const char *data, size_t size)
{
    if (state.data_remaining > 0) {
        size = MIN(size, state.data_remaining);
        state.data_remaining -= size;
        state.handlers->on_data(state.data_channel, data, size);
        return (ssize_t)size;
    }
    struct frame_header header = {};
    size_t buffered = buffer_size(&state.partial_frame);
    if (buffered >= sizeof header)
        memcpy(&header, buffer_data(&state.partial_frame), sizeof header);
    size = MIN(size, sizeof header + header.size - buffered);
    buffer_append(&state.partial_frame, data, size);
    if (buffered + size < sizeof header)
        return (ssize_t)size;
    memcpy(&header, buffer_data(&state.partial_frame), sizeof header);
    if (!is_valid_header(header))
        return fail("a program other than rpcstack wrote to the link: frame type %u, size %u",
                    (unsigned)header.type, (unsigned)header.size);
    if (header.type != FRAME_DATA && buffered + size < sizeof header + header.size)
        return (ssize_t)size;
    struct buffer frame = state.partial_frame; /* a handler may close the link */
    state.partial_frame = (struct buffer){};
    int status = handle_frame(header, buffer_data(&frame) + sizeof header);
    buffer_clear(&frame);
    return status < 0 ? -1 : (ssize_t)size;
}

static void on_readable(struct ev_loop *, ev_io *watcher, int)
{
    static char block[LINK_BLOCK_MAX];
    ssize_t bytes_read = read(watcher->fd, block, sizeof block), parsed = 0;
    if (bytes_read < 0 && errno == EAGAIN)
        return;
    if (!state.has_received) /* the peer has started, and no data is queued yet */
        queue_number(FRAME_PING, LINK_DATA, get_timestamp_ms());
    state.has_received = true;
    state.silent_heartbeats = 0;
    for (ssize_t offset = 0; offset < bytes_read && parsed >= 0 && link_is_open(); offset += parsed)
        parsed = parse_input(block + offset, (size_t)(bytes_read - offset));
    if (bytes_read <= 0)
        set_error_with_code(ERROR_CONNECTION_CLOSED, "the link closed");
    if (bytes_read <= 0 || parsed < 0)
        report_loss();
}

static void on_writable(struct ev_loop *, ev_io *, int)
{
    write_output();
    state.handlers->on_writable();
}

static void on_write_backoff_end(struct ev_loop *loop, ev_timer *, int)
{
    on_writable(loop, nullptr, 0);
}

static void on_before_poll(struct ev_loop *, ev_prepare *, int)
{
    link_flush();
}

static void on_heartbeat(struct ev_loop *, ev_timer *, int)
{
    queue_number(FRAME_PING, LINK_DATA, get_timestamp_ms());
    int limit = state.is_timeout_extended ? EXTENDED_SILENT_HEARTBEATS_MAX : SILENT_HEARTBEATS_MAX;
    if (++state.silent_heartbeats <= limit)
        return;
    set_error_with_code(ERROR_TIMEOUT, "the link has been silent for %g s",
                        HEARTBEAT_SECONDS * limit);
    report_loss();
}

void link_open(int input_fd, int output_fd, const void *preamble, size_t preamble_size,
               const struct link_handlers *handlers)
{
    state = (struct link_state){.handlers = handlers};
    struct window window = window_create();
    size_t threshold = window_get_credit_threshold(&window);
    for (size_t i = 0; i < LINK_CHANNEL_COUNT; i++)
        state.channels[i] =
            (struct channel_state){window, threshold, .credit_threshold = threshold};
    for (int i = 0; i < 2; i++) {
        fcntl(i ? output_fd : input_fd, F_SETFL, O_NONBLOCK);
        set_pipe_size(i ? output_fd : input_fd, MIB(1));
    }
    buffer_append(&state.output, preamble, preamble_size);
    ev_io_init(&state.reader, on_readable, input_fd, EV_READ);
    ev_io_init(&state.writer, on_writable, output_fd, EV_WRITE);
    ev_init(&state.write_backoff, on_write_backoff_end);
    ev_prepare_init(&state.before_poll, on_before_poll);
    ev_timer_init(&state.heartbeat, on_heartbeat, HEARTBEAT_SECONDS, HEARTBEAT_SECONDS);
    ev_io_start(event_loop, &state.reader);
    ev_prepare_start(event_loop, &state.before_poll);
    ev_timer_again(event_loop, &state.heartbeat);
}
