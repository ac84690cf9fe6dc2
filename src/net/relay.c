/* Copies bytes both ways between two sockets. */
#include "net/relay.h"

#include "base/error.h"
#include "os/socket.h"

#include <errno.h>
#include <fcntl.h>

constexpr size_t PIPE_SIZE = KIB(256);

static void release_flows(struct relay *relay)
{
    for (struct flow *flow = relay->flows; flow < relay->flows + 2; flow++) {
        ev_io_stop(event_loop, &flow->source);
        ev_io_stop(event_loop, &flow->sink);
        close_fd(&flow->pipe[0]);
        close_fd(&flow->pipe[1]);
    }
}

static void end_relay(struct relay *relay)
{
    release_flows(relay);
    relay->on_end(relay);
}

static void flush_flow(struct flow *flow)
{
    ssize_t moved_size = splice_pipe(flow->pipe[0], flow->sink.fd, flow->buffered_size);
    if (moved_size < 0 && errno != EAGAIN) {
        /* The sink has closed, but the other flow may still carry data that it sent before. */
        ev_io_stop(event_loop, &flow->source);
        ev_io_stop(event_loop, &flow->sink);
        struct flow *other = &flow->relay->flows[flow == flow->relay->flows];
        if (!ev_is_active(&other->source) && !ev_is_active(&other->sink))
            end_relay(flow->relay);
        return;
    }
    flow->buffered_size -= (size_t)MAX(moved_size, 0);
    ev_io_stop(event_loop, flow->buffered_size ? &flow->source : &flow->sink);
    ev_io_start(event_loop, flow->buffered_size ? &flow->sink : &flow->source);
}

static void on_sink_ready(struct ev_loop *, ev_io *watcher, int)
{
    flush_flow(CONTAINER_OF(watcher, struct flow, sink));
}

static void on_source_ready(struct ev_loop *, ev_io *watcher, int)
{
    struct flow *flow = CONTAINER_OF(watcher, struct flow, source);
    ssize_t moved_size = splice_pipe(watcher->fd, flow->pipe[1], PIPE_SIZE);
    if (moved_size > 0) {
        flow->buffered_size = (size_t)moved_size;
        int source = watcher->fd;
        flush_flow(flow);
        send_quick_ack(source);           /* the message may be incomplete */
        if (moved_size < (ssize_t)KIB(8)) /* a large transfer needs the CPUs for its endpoints */
            loop_start_spinning();
    } else if (moved_size == 0 || errno != EAGAIN) {
        end_relay(flow->relay);
    }
}

int relay_start(struct relay *relay, int first_fd, int second_fd, void (*on_end)(struct relay *))
{
    *relay = (struct relay){{{relay, .pipe = {-1, -1}}, {relay, .pipe = {-1, -1}}}, on_end};
    for (int i = 0; i < 2; i++) {
        struct flow *flow = &relay->flows[i];
        if (open_sized_pipe(flow->pipe, PIPE_SIZE) < 0) {
            set_error("cannot start relaying: %m");
            release_flows(relay);
            return -1;
        }
        ev_io_init(&flow->source, on_source_ready, i ? second_fd : first_fd, EV_READ);
        ev_io_init(&flow->sink, on_sink_ready, i ? first_fd : second_fd, EV_WRITE);
        ev_io_start(event_loop, &flow->source);
    }
    fcntl(first_fd, F_SETFL, O_NONBLOCK);
    fcntl(second_fd, F_SETFL, O_NONBLOCK);
    return 0;
}
