/*
 * A buffered TCP connection for clients. It needs no event loop, blocks only to resolve a host name
 * or in transport_wait(), and never ends the process.
 */
#pragma once

#include "base/buffer.h"
#include "base/spin.h"
#include "net/address.h"
#include "os/mailbox.h"

#include <poll.h>
#include <sys/uio.h>

/* Lets a caller end a wait. All zero never does. */
struct interrupt_check {
    int (*is_requested)(void *context);
    void *context;
    double next_time;
};

/*
 * poll() until the monotonic `deadline`. Runs the check after each signal, and ten times a second.
 * Returns the number of entries with events, or fails with ERROR_INTERRUPTED.
 */
int poll_interruptibly(struct pollfd *entries, size_t count, double deadline,
                       struct interrupt_check *check);

struct transport {
    int fd; /* -1 while closed */
    struct label peer;
    struct buffer input; /* the caller consumes it */
    bool has_input_ended;
    struct iovec destination; /* the part that transport_receive_into() has yet to fill */
    struct interrupt_check interrupt_check; /* for transport_wait(); set it after opening */

    struct spin spin;
    unsigned spinless_wait_count; /* until the peer's CPU is queried again */
    bool has_unacknowledged_input, has_receive_timeout;
    struct mailbox_pair *mailboxes; /* or nullptr. The transport unmaps them */
    bool expects_mailbox_reply, was_mailbox_used;

    bool is_connecting;
    struct addresses addresses;
    size_t next_address;
    double attempt_timeout, attempt_deadline;
    struct output_chunk *first_chunk, *last_chunk;
};

/* Starts connecting. The host's addresses are tried in turn, and share `timeout`. */
int transport_open(struct transport *transport, const struct endpoint *endpoint, double timeout);
/* Also ends the connection for any forked process that has inherited the descriptor. */
void transport_close(struct transport *transport);
/* Closes the transport, and returns its connected socket, which is in blocking mode. */
int transport_take_fd(struct transport *transport);

int transport_queue_copy(struct transport *transport, const void *data, size_t size);
/* The data must stay valid until it is sent or the transport is closed. */
int transport_queue_borrowed(struct transport *transport, const void *data, size_t size);
/* Sends what the socket accepts. After a write error, the input tells why the peer has left. */
void transport_flush(struct transport *transport);
/*
 * Like transport_flush(), but the output is one request, and no other reply is outstanding. Either
 * may then take a mailbox. Call transport_wait() next.
 */
void transport_send_sole_request(struct transport *transport);
/* Drops the output that is not yet sent. */
void transport_drop_output(struct transport *transport);
/* The next `size` bytes of input, including those already buffered, go to `data`. */
void transport_receive_into(struct transport *transport, void *data, size_t size);

struct pollfd transport_get_pollfd(const struct transport *transport);
/* After poll() on that entry: whether it has events, or the connection attempt has timed out. */
bool transport_is_ready(const struct transport *transport, const struct pollfd *entry);
/* Connects, sends and receives as far as is possible now. Fails only to connect, or for memory. */
int transport_advance(struct transport *transport);
/* Blocks until it can advance, and does. Returns 0 after `timeout` seconds, else 1 or -1. */
int transport_wait(struct transport *transport, double timeout);
