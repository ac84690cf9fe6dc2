/* Accepts connections, and pauses while no descriptor is available. */
#include "net/listener.h"

#include "base/error.h"
#include "base/log.h"
#include "os/socket.h"

#include <errno.h>
#include <fcntl.h>

enum { ERRORS_PER_SECOND = 10 };
constexpr double PAUSE_SECONDS = 0.1;

void listener_log_error(struct listener *listener, const char *message)
{
    if (get_monotonic_seconds() - listener->window_start >= 1) {
        if (listener->error_count > ERRORS_PER_SECOND)
            log_warning("%u more errors caused by peers were not logged",
                        listener->error_count - ERRORS_PER_SECOND);
        listener->window_start = get_monotonic_seconds();
        listener->error_count = 0;
    }
    if (++listener->error_count <= ERRORS_PER_SECOND)
        log_warning("%s", message);
}

static void on_pause_end(struct ev_loop *loop, ev_timer *timer, int)
{
    ev_io_start(loop, &CONTAINER_OF(timer, struct listener, pause_timer)->watcher);
}

static void on_readable(struct ev_loop *loop, ev_io *watcher, int)
{
    struct listener *listener = CONTAINER_OF(watcher, struct listener, watcher);
    /* Admission needs a descriptor too. Without one, the peer must wait and not be refused. */
    AUTO_CLOSE int reserved_fd = fcntl(watcher->fd, F_DUPFD_CLOEXEC, 0);
    AUTO_CLOSE int fd = reserved_fd < 0 ? -1 : accept4(watcher->fd, nullptr, nullptr, SOCK_CLOEXEC);
    close_fd(&reserved_fd);
    if (fd < 0) {
        if (errno == EAGAIN || errno == ECONNABORTED)
            return;
        set_error("cannot accept connections for now: %m");
        listener_log_error(listener, get_error_message());
        ev_io_stop(loop, watcher); /* the connection stays queued, so the loop would spin */
        timer_arm(&listener->pause_timer, PAUSE_SECONDS);
    } else if (admission_check(&listener->admission, fd) < 0) {
        listener_log_error(listener, get_error_message());
    } else {
        configure_connection(fd, listener->keep_alive);
        listener->on_connection(take_fd(&fd));
    }
}

int listener_open(struct listener *listener, int fd, const char *allow, double keep_alive,
                  void (*on_connection)(int fd))
{
    union address bound = get_local_address(fd);
    *listener = (struct listener){.keep_alive = keep_alive, .on_connection = on_connection};
    if (admission_init(allow, &bound, &listener->admission) < 0)
        return -1;
    ev_io_init(&listener->watcher, on_readable, fd, EV_READ);
    ev_init(&listener->pause_timer, on_pause_end);
    ev_io_start(event_loop, &listener->watcher);
    log_info("listening on %s%s", address_format(&bound).text,
             address_is_loopback(&bound) ? " (this host only; --host 0.0.0.0 opens it)" : "");
    return 0;
}

void listener_close(struct listener *listener)
{
    if (!listener->on_connection)
        return;
    ev_io_stop(event_loop, &listener->watcher);
    ev_timer_stop(event_loop, &listener->pause_timer);
    close(listener->watcher.fd);
    admission_clear(&listener->admission);
    *listener = (struct listener){};
}
