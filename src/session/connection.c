/* Buffers the client's socket, and shares it with the server's read-ahead. */
#include "session/connection.h"

#include "base/error.h"
#include "os/socket.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>

/* Bounds each blocking send, so that a slow transfer does not exceed the idle timeout. */
constexpr size_t SEND_SIZE_MAX = MIB(4);

static void record_waiting(struct connection *connection, bool is_waiting)
{
    atomic_store_explicit(&connection->shared->waiting_since_ms,
                          is_waiting ? (int64_t)(get_monotonic_seconds() * 1e3) : 0,
                          memory_order_relaxed);
}

/* Takes the result of a blocking call. Returns the bytes transferred, which are 0 after EINTR. */
static ssize_t finish_wait(struct connection *connection, ssize_t result)
{
    record_waiting(connection, false);
    if (result > 0 || (result < 0 && errno == EINTR))
        return MAX(result, 0);
    connection->is_broken = true;
    return fail("the connection was lost");
}

/* `mailbox` may be nullptr. Returns -1 if nothing has arrived. */
static ssize_t spin_receive(struct connection *connection, struct mailbox *mailbox, void *data,
                            size_t size, int flags)
{
    /* Spinning on the client's CPU delays the client, and a session is too short to learn that. */
    ssize_t bytes_read = -1;
    if (connection->was_mailbox_used || !is_peer_on_same_cpu(connection->fd)) {
        spin_begin(&connection->spin);
        while (bytes_read < 0 && spin_should_continue(&connection->spin) &&
               !(mailbox && mailbox_poll(mailbox)))
            bytes_read = recv(connection->fd, data, size, flags | MSG_DONTWAIT);
    }
    size_t message_size = mailbox ? mailbox_close(mailbox) : 0;
    if (!(connection->was_mailbox_used = message_size > 0 && bytes_read < 0))
        return bytes_read;
    memcpy(data, mailbox->data, message_size);
    return (ssize_t)message_size;
}

static void release_socket(struct connection *connection)
{
    if (!connection->owns_socket)
        return;
    connection->owns_socket = false;
    atomic_store_explicit(&connection->shared->reader, READ_BY_NOBODY, memory_order_release);
}

/* Returns whether the server has read ahead since release_socket(). */
static bool acquire_socket(struct connection *connection)
{
    while (!connection->owns_socket &&
           !atomic_compare_exchange_strong(&connection->shared->reader, &(int){READ_BY_NOBODY},
                                           READ_BY_WORKER))
        sched_yield();
    connection->owns_socket = true;
    return connection->shared->read_ahead > 0;
}

static ssize_t consume_read_ahead(struct connection *connection, void *data, size_t size)
{
    struct shared_state *shared = connection->shared;
    uint32_t *offset = &connection->read_ahead_offset;
    ssize_t bytes_read =
        pread(connection->shared_file, data, MIN(size, shared->read_ahead - *offset),
              (off_t)(sizeof *shared + *offset));
    *offset += (uint32_t)MAX(bytes_read, 0);
    if (*offset == shared->read_ahead)
        shared->read_ahead = *offset = 0;
    return finish_wait(connection, bytes_read);
}

static ssize_t receive_bytes(struct connection *connection, void *data, size_t size,
                             bool is_mid_packet)
{
    if (acquire_socket(connection))
        return consume_read_ahead(connection, data, size);
    if (is_mid_packet) {
        ssize_t bytes_read = recv(connection->fd, data, size, MSG_DONTWAIT);
        if (bytes_read > 0)
            return bytes_read;
        send_quick_ack(connection->fd);
    }
    /*
     * Until the dialect is known, the server can reply for a killed worker only if it knows whether
     * a request has been consumed. So peek, set in_request, and only then consume.
     */
    int flags = connection->shared->dialect == DIALECT_UNKNOWN && !is_mid_packet ? MSG_PEEK : 0;
    record_waiting(connection, true);
    static_assert(MAILBOX_CAPACITY <= sizeof connection->input);
    struct mailbox *mailbox =
        connection->mailboxes && !is_mid_packet ? &connection->mailboxes->requests : nullptr;
    ssize_t bytes_read = size <= sizeof connection->input
                             ? spin_receive(connection, mailbox, data, size, flags)
                             : -1;
    if (bytes_read < 0)
        bytes_read = recv(connection->fd, data, size, flags);
    if ((bytes_read = finish_wait(connection, bytes_read)) <= 0 || !flags)
        return bytes_read;
    connection->shared->in_request = true;
    return finish_wait(connection, recv(connection->fd, data, (size_t)bytes_read, 0));
}

static size_t get_buffered_size(const struct connection *connection)
{
    return connection->input_end - connection->input_start;
}

static int fill_input(struct connection *connection, size_t required_size, bool is_mid_packet)
{
    for (size_t size; (size = get_buffered_size(connection)) < required_size;) {
        memmove(connection->input, connection->input + connection->input_start, size);
        connection->input_start = 0;
        connection->input_end = size;
        ssize_t bytes_read =
            receive_bytes(connection, connection->input + size, sizeof connection->input - size,
                          is_mid_packet || size > 0);
        if (bytes_read < 0)
            return -1;
        connection->input_end += (size_t)bytes_read;
    }
    return 0;
}

static int read_body(struct packet_reader *reader, void *data, size_t size)
{
    struct connection *connection = CONTAINER_OF(reader, struct connection, reader);
    if (size < sizeof connection->input && fill_input(connection, size, true) < 0)
        return -1;
    size_t offset = MIN(size, get_buffered_size(connection));
    if (offset > 0)
        memcpy(data, connection->input + connection->input_start, offset);
    connection->input_start += offset;
    while (offset < size) {
        ssize_t bytes_read = receive_bytes(connection, (char *)data + offset, size - offset, true);
        if (bytes_read < 0)
            return -1;
        offset += (size_t)bytes_read;
    }
    if (reader->remaining == 0)
        release_socket(connection);
    return 0;
}

void connection_open(struct connection *connection, int fd, struct shared_state *shared,
                     int shared_file)
{
    connection->reader.read = read_body;
    connection->fd = fd;
    connection->shared = shared;
    connection->shared_file = shared_file;
    connection->owns_socket = true;
}

int connection_next_packet(struct connection *connection, int32_t *code)
{
    uint64_t *length = &connection->reader.remaining;
    do { /* empty packets are ignored */
        if (fill_input(connection, sizeof *length, false) < 0)
            return get_buffered_size(connection) > 0 ? -1 : 0;
        memcpy(length, connection->input + connection->input_start, sizeof *length);
        connection->input_start += sizeof *length;
    } while (*length == 0);
    atomic_store_explicit(&connection->shared->in_request, true, memory_order_relaxed);
    atomic_fetch_add_explicit(&connection->shared->requests, 1, memory_order_relaxed);
    return packet_read(&connection->reader, code, sizeof *code) < 0 ? -1 : 1;
}

int connection_peek(struct connection *connection, struct span *bytes)
{
    size_t size = (size_t)MIN(connection->reader.remaining, DIALECT_PREFIX_SIZE);
    if (fill_input(connection, size, true) < 0)
        return -1;
    *bytes = (struct span){connection->input + connection->input_start, size};
    return 0;
}

bool connection_has_input(struct connection *connection)
{
    return acquire_socket(connection) || get_buffered_size(connection) > 0;
}

bool connection_poll(struct connection *connection, int other_fd, bool polls_client)
{
    if (polls_client && connection_has_input(connection))
        return false;
    struct pollfd fds[] = {{other_fd, POLLIN, 0}, {connection->fd, POLLIN, 0}};
    record_waiting(connection, polls_client);
    spin_begin(&connection->spin);
    while (poll(fds, polls_client ? 2 : 1, spin_should_continue(&connection->spin) ? 0 : -1) <= 0)
        continue;
    record_waiting(connection, false);
    return fds[0].revents;
}

int connection_read_to_file(struct connection *connection, int file, uint64_t size)
{
    static char chunk[KIB(256)]; /* stays in the CPU cache between the read and the write */
    while (size > 0) {
        size_t chunk_size = (size_t)MIN(size, sizeof chunk);
        if (packet_read(&connection->reader, chunk, chunk_size) < 0)
            return -1;
        if (file >= 0 && write_all(file, chunk, chunk_size) < 0)
            return fail("%m");
        size -= chunk_size;
    }
    return 0;
}

int connection_skip_packet(struct connection *connection)
{
    return connection_read_to_file(connection, -1, connection->reader.remaining);
}

static void exit_if_expired(struct shared_state *shared)
{
    if (!shared->expired)
        return;
    shared->replying = false;
    _exit(EXIT_SUCCESS);
}

void connection_begin_reply(struct connection *connection)
{
    connection->shared->replying = true;
    exit_if_expired(connection->shared);
}

void connection_end_reply(struct connection *connection)
{
    struct shared_state *shared = connection->shared;
    if (connection->is_broken)
        return;
    atomic_store_explicit(&shared->in_request,
                          get_buffered_size(connection) > 0 || shared->read_ahead > 0,
                          memory_order_relaxed);
    shared->replying = false;
    exit_if_expired(shared);
}

static int send_all(struct connection *connection, struct span head, struct span tail, int flags)
{
    struct iovec parts[] = {{(void *)head.data, head.size}, {(void *)tail.data, 0}};
    while (get_parts_size(parts, COUNT(parts)) + tail.size > 0) {
        size_t added_size = MIN(tail.size, SEND_SIZE_MAX - parts[1].iov_len);
        parts[1].iov_len += added_size;
        tail.size -= added_size;
        record_waiting(connection, true);
        if (finish_wait(connection, send_parts(connection->fd, parts, COUNT(parts), flags)) < 0)
            return -1;
    }
    return 0;
}

int connection_write(struct connection *connection, struct span head, struct span tail)
{
    return send_all(connection, head, tail, 0);
}

static int send_with_file(struct connection *connection, struct span head, int file, size_t size)
{
    if (send_all(connection, head, (struct span){}, SEND_MORE) < 0)
        return -1;
    for (off_t offset = 0; (size_t)offset < size;) {
        size_t chunk_size = MIN(size - (size_t)offset, SEND_SIZE_MAX);
        record_waiting(connection, true);
        if (finish_wait(connection, send_from_file(connection->fd, file, &offset, chunk_size)) < 0)
            return -1;
    }
    return 0;
}

static bool send_to_mailbox(struct connection *connection, struct span head, struct span tail)
{
    if (!connection->mailboxes)
        return false;
    mailbox_open(&connection->mailboxes->requests); /* first, since the client may be quick */
    struct iovec parts[] = {{(void *)head.data, head.size}, {(void *)tail.data, tail.size}};
    return mailbox_try_send(&connection->mailboxes->replies, parts, COUNT(parts));
}

int connection_send_reply(struct connection *connection, struct packet *packet, int tail_file)
{
    if (packet_seal(packet) < 0)
        return -1;
    struct span head = {buffer_data(&packet->head), buffer_size(&packet->head)};
    connection_begin_reply(connection);
    int status = 0;
    if (tail_file >= 0)
        status = send_with_file(connection, head, tail_file, packet->tail.size);
    else if (!send_to_mailbox(connection, head, packet->tail))
        status = connection_write(connection, head, packet->tail);
    connection_end_reply(connection);
    return status;
}
