/* What sockets need beyond POSIX, and small helpers for them. */
#pragma once

#include "base/util.h"

#include <sys/socket.h>
#include <sys/uio.h>

/* A flag for sending: more data follows at once, so the kernel may coalesce it. */
enum { SEND_MORE = MSG_MORE };

void set_socket_option(int fd, int level, int name, int value);

/* Disables Nagle's algorithm, and drops a peer that is unreachable for `timeout_seconds`. */
void configure_connection(int fd, double timeout_seconds);

/*
 * TVM's peers write a message in pieces with Nagle's algorithm on, so its rest waits for our
 * acknowledgement, which Linux would delay by 40 ms. Call this while a message is incomplete.
 */
void send_quick_ack(int fd);

/* Makes a blocking call on the socket fail after `seconds`. */
void set_socket_timeout(int fd, double seconds);

/* Sends once, without SIGPIPE, and advances `parts` past the bytes sent. Returns as send() does. */
ssize_t send_parts(int fd, struct iovec *parts, size_t count, int flags);
size_t get_parts_size(const struct iovec *parts, size_t count);

/* True if the peer has closed or reset the connection, whatever is left to read. */
bool is_peer_closed(int fd);
/* Whether the last packet arrived on this thread's CPU, as it does from a local peer on it. */
bool is_peer_on_same_cpu(int fd);
/* The process at the other end of a Unix socket, or 0 if it is not visible. */
pid_t get_peer_pid(int fd);

/* These move bytes within the kernel, and return as write() does. */
ssize_t send_from_file(int fd, int file, off_t *offset, size_t size);
ssize_t splice_pipe(int from, int to, size_t size); /* one is the pipe; it never blocks */
int open_sized_pipe(int ends[2], size_t size);
/* Best effort; does nothing if `fd` is not a pipe. */
void set_pipe_size(int fd, size_t size);
/* The number of bytes in a pipe. `fd` is either end. */
size_t get_readable_size(int fd);
