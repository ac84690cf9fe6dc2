/* Linux's socket options and calls. */
#include "os/socket.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/time.h>

void set_socket_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

void configure_connection(int fd, double timeout_seconds)
{
    int probe_interval = (int)MIN(MAX(timeout_seconds / 3, 1), INT16_MAX);
    set_socket_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_socket_option(fd, SOL_SOCKET, SO_KEEPALIVE, timeout_seconds > 0);
    set_socket_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, probe_interval);
    set_socket_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, probe_interval);
    set_socket_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
                      (int)MIN(timeout_seconds * 1000, INT32_MAX));
}

void send_quick_ack(int fd)
{
    set_socket_option(fd, IPPROTO_TCP, TCP_QUICKACK, 1);
}

void set_socket_timeout(int fd, double seconds)
{
    long long microseconds = (long long)(MIN(MAX(seconds, 0.001), 1e9) * 1e6);
    struct timeval limit = {(time_t)(microseconds / 1000000),
                            (suseconds_t)(microseconds % 1000000)};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

ssize_t send_parts(int fd, struct iovec *parts, size_t count, int flags)
{
    ssize_t sent = sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = (uint8_t)count},
                           flags | MSG_NOSIGNAL);
    for (size_t remaining = (size_t)MAX(sent, 0); remaining > 0; parts++) {
        size_t part = MIN(remaining, parts->iov_len);
        if (part > 0)
            *parts = (struct iovec){(char *)parts->iov_base + part, parts->iov_len - part};
        remaining -= part;
    }
    return sent;
}

size_t get_parts_size(const struct iovec *parts, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].iov_len;
    return size;
}

bool is_peer_closed(int fd)
{
    return poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) == 1;
}

bool is_peer_on_same_cpu(int fd)
{
    int cpu = -1;
    getsockopt(fd, SOL_SOCKET, SO_INCOMING_CPU, &cpu, &(socklen_t){sizeof cpu});
    return cpu == sched_getcpu();
}

pid_t get_peer_pid(int fd)
{
    struct ucred peer = {};
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.pid;
}

ssize_t send_from_file(int fd, int file, off_t *offset, size_t size)
{
    return sendfile(fd, file, offset, size);
}

ssize_t splice_pipe(int from, int to, size_t size)
{
    return splice(from, nullptr, to, nullptr, size, SPLICE_F_NONBLOCK);
}

void set_pipe_size(int fd, size_t size)
{
    fcntl(fd, F_SETPIPE_SZ, (int)size);
}

int open_sized_pipe(int ends[2], size_t size)
{
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    set_pipe_size(ends[0], size);
    return 0;
}

size_t get_readable_size(int fd)
{
    int size = 0;
    ioctl(fd, FIONREAD, &size);
    return (size_t)size;
}
