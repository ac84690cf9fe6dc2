/* Watches sockets for EPOLLRDHUP. */
#include "os/hangup.h"

#include "base/error.h"

#include <sys/epoll.h>

/* libev cannot watch for a hang-up alone, so it watches an epoll set that does. */
static ev_io epoll_watcher;

static void on_event(struct ev_loop *, ev_io *, int)
{
    struct epoll_event event;
    if (epoll_wait(epoll_watcher.fd, &event, 1, 0) != 1)
        return;
    struct hangup *hangup = event.data.ptr;
    hangup->on_hangup(hangup);
}

int hangups_open()
{
    int fd = epoll_create1(EPOLL_CLOEXEC);
    if (fd < 0)
        return fail("cannot watch clients: %m");
    ev_io_init(&epoll_watcher, on_event, fd, EV_READ);
    ev_io_start(event_loop, &epoll_watcher);
    return 0;
}

int hangup_watch(struct hangup *hangup, int fd, void (*on_hangup)(struct hangup *))
{
    hangup->on_hangup = on_hangup;
    struct epoll_event event = {EPOLLRDHUP | EPOLLONESHOT, {.ptr = hangup}};
    return epoll_ctl(epoll_watcher.fd, EPOLL_CTL_ADD, fd, &event) < 0
               ? fail("cannot watch a client: %m")
               : 0;
}

void hangup_unwatch(int fd)
{
    epoll_ctl(epoll_watcher.fd, EPOLL_CTL_DEL, fd, nullptr);
}
