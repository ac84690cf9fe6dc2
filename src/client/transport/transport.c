/* Connects, sends and receives without blocking. */
#include "client/transport/transport.h"

#include "base/error.h"
#include "net/connect.h"
#include "os/socket.h"

#include <errno.h>
#include <math.h>
#include <netdb.h>

enum { SEND_CHUNKS_MAX = 64, SPINLESS_WAIT_COUNT = 16 };
constexpr double UNREACHABLE_PEER_TIMEOUT = 30;
constexpr double INTERRUPT_CHECK_INTERVAL = 0.1;

struct output_chunk {
    struct output_chunk *next;
    struct iovec unsent;
    char copy[];
};

static int connect_next_address(struct transport *transport, int error)
{
    close_fd(&transport->fd);
    while (transport->next_address < transport->addresses.count) {
        transport->fd = connect_begin(&transport->addresses.items[transport->next_address++]);
        transport->attempt_deadline = get_monotonic_seconds() + transport->attempt_timeout;
        if (transport->fd >= 0)
            return 0;
        error = errno;
    }
    return fail_with_code(ERROR_UNREACHABLE, "cannot connect to %s: %s", transport->peer.text,
                          strerror(error));
}

int transport_open(struct transport *transport, const struct endpoint *endpoint, double timeout)
{
    *transport = (struct transport){.fd = -1,
                                    .peer = endpoint_format(endpoint->host, endpoint->port),
                                    .is_connecting = true,
                                    .addresses = resolve_endpoint(endpoint, false)};
    if (transport->addresses.error)
        return fail_with_code(ERROR_UNREACHABLE, "cannot resolve %s: %s", endpoint->host,
                              gai_strerror(transport->addresses.error));
    transport->attempt_timeout = timeout / (double)transport->addresses.count;
    return connect_next_address(transport, 0);
}

static void drop_first_chunk(struct transport *transport)
{
    struct output_chunk *chunk = transport->first_chunk;
    transport->first_chunk = chunk->next;
    free(chunk);
}

void transport_drop_output(struct transport *transport)
{
    while (transport->first_chunk)
        drop_first_chunk(transport);
}

int transport_take_fd(struct transport *transport)
{
    transport_drop_output(transport);
    transport->destination = (struct iovec){};
    transport->expects_mailbox_reply = false;
    mailbox_pair_unmap(&transport->mailboxes);
    buffer_clear(&transport->input);
    return take_fd(&transport->fd);
}

void transport_close(struct transport *transport)
{
    AUTO_CLOSE int fd = transport_take_fd(transport);
    if (fd >= 0)
        shutdown(fd, SHUT_RDWR);
}

static int queue_chunk(struct transport *transport, const void *data, size_t size, bool is_copied)
{
    if (size == 0)
        return 0;
    struct output_chunk *chunk = malloc(sizeof *chunk + (is_copied ? size : 0));
    if (!chunk)
        return fail_out_of_memory();
    chunk->next = nullptr;
    chunk->unsent =
        (struct iovec){is_copied ? memcpy(chunk->copy, data, size) : (void *)data, size};
    *(transport->first_chunk ? &transport->last_chunk->next : &transport->first_chunk) = chunk;
    transport->last_chunk = chunk;
    return 0;
}

int transport_queue_copy(struct transport *transport, const void *data, size_t size)
{
    return queue_chunk(transport, data, size, true);
}

int transport_queue_borrowed(struct transport *transport, const void *data, size_t size)
{
    return queue_chunk(transport, data, size, false);
}

static size_t list_output(const struct transport *transport, struct iovec parts[SEND_CHUNKS_MAX])
{
    size_t count = 0;
    for (const struct output_chunk *chunk = transport->first_chunk;
         chunk && count < SEND_CHUNKS_MAX; chunk = chunk->next)
        parts[count++] = chunk->unsent;
    return count;
}

void transport_flush(struct transport *transport)
{
    while (transport->first_chunk && !transport->is_connecting) {
        struct iovec parts[SEND_CHUNKS_MAX];
        size_t count = list_output(transport, parts);
        bool has_failed = send_parts(transport->fd, parts, count, MSG_DONTWAIT) < 0 &&
                          errno != EAGAIN && errno != EINTR;
        transport->has_unacknowledged_input = false;
        for (size_t i = 0; i < count && transport->first_chunk; i++) {
            if (parts[i].iov_len > 0 && !has_failed) {
                transport->first_chunk->unsent = parts[i];
                return;
            }
            drop_first_chunk(transport);
        }
    }
}

/* Spinning on the peer's CPU would only delay the peer. One that uses the mailbox is not there. */
static bool may_spin(struct transport *transport)
{
    if (transport->spinless_wait_count > 0)
        transport->spinless_wait_count--;
    else if (!transport->was_mailbox_used && is_peer_on_same_cpu(transport->fd))
        transport->spinless_wait_count = SPINLESS_WAIT_COUNT;
    else
        return true;
    return false;
}

void transport_send_sole_request(struct transport *transport)
{
    if (transport->mailboxes && transport->first_chunk && may_spin(transport)) {
        struct iovec parts[SEND_CHUNKS_MAX];
        transport->expects_mailbox_reply = true;
        transport->has_unacknowledged_input = false;
        mailbox_open(&transport->mailboxes->replies);
        if (mailbox_try_send(&transport->mailboxes->requests, parts, list_output(transport, parts)))
            transport_drop_output(transport);
    }
    transport_flush(transport);
}

struct pollfd transport_get_pollfd(const struct transport *transport)
{
    bool needs_write = transport->is_connecting || transport->first_chunk;
    return (struct pollfd){transport->fd, needs_write ? POLLIN | POLLOUT : POLLIN};
}

bool transport_is_ready(const struct transport *transport, const struct pollfd *entry)
{
    return entry->revents ||
           (transport->is_connecting && get_monotonic_seconds() >= transport->attempt_deadline);
}

static int advance_connect(struct transport *transport)
{
    if (poll(&(struct pollfd){transport->fd, POLLOUT}, 1, 0) != 1)
        return get_monotonic_seconds() < transport->attempt_deadline
                   ? 0
                   : connect_next_address(transport, ETIMEDOUT);
    int error = connect_finish(transport->fd);
    if (error)
        return connect_next_address(transport, error);
    configure_connection(transport->fd, UNREACHABLE_PEER_TIMEOUT);
    transport->is_connecting = false;
    transport_flush(transport);
    return 0;
}

static void advance_destination(struct transport *transport, size_t size)
{
    transport->destination.iov_base = (char *)transport->destination.iov_base + size;
    transport->destination.iov_len -= size;
}

void transport_receive_into(struct transport *transport, void *data, size_t size)
{
    size_t buffered_size = MIN(size, buffer_size(&transport->input));
    transport->destination = (struct iovec){data, size};
    if (buffered_size == 0)
        return;
    memcpy(data, buffer_data(&transport->input), buffered_size);
    buffer_consume(&transport->input, buffered_size);
    advance_destination(transport, buffered_size);
}

/* Returns 1 after data or the end of the input, 0 if neither has arrived, or -1. */
static int receive_input(struct transport *transport, int flags)
{
    char block[KIB(16)]; /* so that an idle connection needs no buffer */
    struct buffer *input = &transport->input;
    struct iovec space = {block, sizeof block};
    if (transport->destination.iov_len > 0)
        space = transport->destination;
    else if (input->capacity - input->end > sizeof block)
        space = (struct iovec){input->memory + input->end, input->capacity - input->end};
    ssize_t size = recv(transport->fd, space.iov_base, space.iov_len, flags);
    transport->has_input_ended = size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR);
    if (size <= 0)
        return transport->has_input_ended;
    transport->has_unacknowledged_input = true;
    if (transport->destination.iov_len > 0)
        advance_destination(transport, (size_t)size);
    else if (space.iov_base != block)
        input->end += (size_t)size;
    else if (buffer_try_append(input, block, (size_t)size) < 0)
        return fail_out_of_memory();
    return 1;
}

int transport_advance(struct transport *transport)
{
    if (transport->is_connecting)
        return advance_connect(transport);
    transport_flush(transport);
    return receive_input(transport, MSG_DONTWAIT) < 0 ? -1 : 0;
}

static int run_interrupt_check(struct interrupt_check *check, double time)
{
    if (!check->is_requested || time < check->next_time)
        return 0;
    check->next_time = time + INTERRUPT_CHECK_INTERVAL;
    return check->is_requested(check->context)
               ? fail_with_code(ERROR_INTERRUPTED, "the wait was interrupted")
               : 0;
}

int poll_interruptibly(struct pollfd *entries, size_t count, double deadline,
                       struct interrupt_check *check)
{
    double time = get_monotonic_seconds();
    do {
        if (run_interrupt_check(check, time) < 0)
            return -1;
        double seconds = (check->is_requested ? MIN(deadline, check->next_time) : deadline) - time;
        int ready_count = poll(entries, count, (int)MIN(MAX(seconds, 0) * 1e3 + 1, INT_MAX));
        if (ready_count > 0)
            return ready_count;
        if (ready_count < 0)
            check->next_time = 0;
        time = get_monotonic_seconds();
    } while (time < deadline);
    return 0;
}

/* These two return as receive_input() does. `mailbox` may be nullptr. */
static int spin_for_input(struct transport *transport, const struct mailbox *mailbox)
{
    int status = 0;
    spin_begin(&transport->spin);
    while (status == 0 && spin_should_continue(&transport->spin) &&
           !(mailbox && mailbox_poll(mailbox)))
        status = receive_input(transport, MSG_DONTWAIT);
    return status;
}

/* One system call where poll() needs two. It returns in time for the next interrupt check. */
static int block_for_input(struct transport *transport)
{
    if (transport->interrupt_check.is_requested && !transport->has_receive_timeout)
        set_socket_timeout(transport->fd, INTERRUPT_CHECK_INTERVAL);
    transport->has_receive_timeout = true;
    int status = receive_input(transport, 0);
    if (status == 0)
        transport->interrupt_check.next_time = 0;
    return status;
}

/* Returns `status`, or 1 if the mailbox adds the reply to the input. */
static int close_mailbox(struct transport *transport, struct mailbox *mailbox, int status)
{
    size_t size = mailbox ? mailbox_close(mailbox) : 0;
    transport->expects_mailbox_reply = false;
    if (!(transport->was_mailbox_used = size > 0 && status == 0))
        return status;
    return buffer_try_append(&transport->input, mailbox->data, size) < 0 ? fail_out_of_memory() : 1;
}

int transport_wait(struct transport *transport, double timeout)
{
    bool had_output = transport->first_chunk;
    transport_flush(transport);
    if (had_output && !transport->first_chunk)
        return 1; /* the caller may be waiting for just that, with the reply already received */
    if (transport->has_unacknowledged_input)
        send_quick_ack(transport->fd);
    struct mailbox *mailbox =
        transport->expects_mailbox_reply ? &transport->mailboxes->replies : nullptr;
    bool awaits_only_input = !transport->is_connecting && !transport->first_chunk;
    int status = run_interrupt_check(&transport->interrupt_check, get_monotonic_seconds());
    if (status == 0 && awaits_only_input && (mailbox || may_spin(transport)))
        status = spin_for_input(transport, mailbox);
    status = close_mailbox(transport, mailbox, status);
    if (status == 0 && awaits_only_input && isinf(timeout))
        status = block_for_input(transport);
    if (status != 0)
        return status;
    bool is_connecting = transport->is_connecting;
    double deadline =
        is_connecting ? transport->attempt_deadline : get_monotonic_seconds() + timeout;
    struct pollfd entry = transport_get_pollfd(transport);
    status = poll_interruptibly(&entry, 1, deadline, &transport->interrupt_check);
    if (status < 0 || (status == 0 && !is_connecting))
        return status;
    return transport_advance(transport) < 0 ? -1 : 1;
}
