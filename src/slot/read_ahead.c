/* Copies pipelined requests from the client's socket to the shared file. */
#include "slot/read_ahead.h"

#include "base/error.h"
#include "base/loop.h"

#include <errno.h>
#include <sys/socket.h>

constexpr size_t READ_AHEAD_MAX = MIB(256);
constexpr double POLL_SECONDS = 0.4;

static struct {
    struct shared_state *shared;
    int shared_fd;
    void (*on_failure)();
    ev_timer poll_timer;
    ev_io reader; /* active only during a request that has lasted from one poll to the next */
    unsigned request_number;
} state;

static bool is_same_request()
{
    return state.shared->requests == state.request_number && state.shared->reader == READ_BY_NOBODY;
}

/* Returns 0 if there may be more to read. */
static int buffer_block()
{
    char block[KIB(64)];
    size_t buffered_size = state.shared->read_ahead;
    ssize_t bytes_read = recv(state.reader.fd, block, sizeof block, MSG_DONTWAIT);
    if (bytes_read <= 0)
        return bytes_read == 0 || errno != EAGAIN;
    if (buffered_size > READ_AHEAD_MAX - (size_t)bytes_read)
        return fail("the client sent over the limit of 256 MiB behind a call that was running");
    if (pwrite(state.shared_fd, block, (size_t)bytes_read,
               (off_t)(sizeof *state.shared + buffered_size)) != bytes_read)
        return fail("cannot buffer what the client sent behind a call: %m");
    state.shared->read_ahead = (uint32_t)(buffered_size + (size_t)bytes_read);
    return 0;
}

static void on_data(struct ev_loop *loop, ev_io *watcher, int)
{
    if (!is_same_request() || !atomic_compare_exchange_strong(
                                  &state.shared->reader, &(int){READ_BY_NOBODY}, READ_BY_SERVER)) {
        ev_io_stop(loop, watcher);
        return;
    }
    int status = buffer_block();
    if (status != 0)
        ev_io_stop(loop, watcher);
    if (status < 0)
        state.on_failure(); /* bytes are lost, so the worker never gets the socket back */
    else
        state.shared->reader = READ_BY_NOBODY;
}

static void on_poll_timer(struct ev_loop *loop, ev_timer *, int)
{
    if (is_same_request())
        ev_io_start(loop, &state.reader);
    state.request_number = state.shared->requests;
}

void read_ahead_start(int client_fd, struct shared_state *shared, int shared_fd,
                      void (*on_failure)())
{
    state.shared = shared;
    state.shared_fd = shared_fd;
    state.on_failure = on_failure;
    state.request_number = 0;
    ev_io_init(&state.reader, on_data, client_fd, EV_READ);
    ev_timer_init(&state.poll_timer, on_poll_timer, POLL_SECONDS, POLL_SECONDS);
    ev_timer_start(event_loop, &state.poll_timer);
}

void read_ahead_stop()
{
    ev_io_stop(event_loop, &state.reader);
    ev_timer_stop(event_loop, &state.poll_timer);
}
