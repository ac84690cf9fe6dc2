/* Accepts connections, and recreates the socket if it is removed. */
#include "supervisor/control_socket.h"

#include "base/error.h"
#include "base/log.h"
#include "protocol/control/names.h"
#include "supervisor/control_requests.h"
#include "supervisor/status_poll.h"

#include <errno.h>
#include <utlist.h>

struct connection {
    struct channel channel;
    bool awaits_stop;
    struct connection *prev, *next;
};

static struct {
    struct stack *stack; /* nullptr if it has no name */
    struct name_claim claim;
    ev_io listener;
    struct connection *connections;
    char *last_error;
} control;

static void on_request(struct channel *channel, const struct control *request)
{
    CONTAINER_OF(channel, struct connection, channel)->awaits_stop |= request->kind == CONTROL_DOWN;
    handle_control_request(control.stack, channel, request);
}

static void on_connection_closed(struct channel *channel)
{
    struct connection *connection = CONTAINER_OF(channel, struct connection, channel);
    status_polls_cancel(channel);
    DL_DELETE(control.connections, connection);
    free(connection);
}

static void on_accept(struct ev_loop *loop, ev_io *listener, int)
{
    int fd = accept4(listener->fd, nullptr, nullptr, SOCK_CLOEXEC);
    if (fd >= 0) {
        struct connection *connection = NEW(struct connection);
        DL_APPEND(control.connections, connection);
        channel_open(&connection->channel, fd, on_request, on_connection_closed);
    } else if (errno != EAGAIN) {
        log_warning("cannot accept on the control socket for now: %m");
        ev_io_stop(loop, listener); /* until the next control_socket_repair() */
    }
}

static int claim_name()
{
    if (name_claim(control.stack->name, &control.claim) < 0)
        return -1;
    ev_io_init(&control.listener, on_accept, control.claim.listener, EV_READ);
    ev_io_start(event_loop, &control.listener);
    return 0;
}

int control_socket_open(struct stack *stack)
{
    control.stack = stack->name ? stack : nullptr;
    return stack->name ? claim_name() : 0;
}

void control_socket_repair()
{
    if (!control.stack)
        return;
    if (name_is_reachable(&control.claim)) {
        ev_io_start(event_loop, &control.listener);
        return;
    }
    ev_io_stop(event_loop, &control.listener);
    name_release(&control.claim);
    if (claim_name() < 0 && is_new_error(&control.last_error))
        log_error("the control socket was removed, and cannot be recreated: %s",
                  get_error_message());
}

/* A shard that saves may take any time, so the timeout of `down` is extended repeatedly. */
void control_socket_extend_stop_timeout()
{
    struct connection *connection;
    DL_FOREACH (control.connections, connection)
        if (connection->awaits_stop)
            channel_send(&connection->channel, &(struct control){CONTROL_STOPPING});
}

void control_socket_close(const char *error)
{
    struct connection *connection;
    DL_FOREACH (control.connections, connection)
        if (error)
            channel_send(&connection->channel, &(struct control){CONTROL_ERROR, .error = error});
    if (control.stack)
        name_release(&control.claim);
}
