/* Notifications, the watchdog and socket activation. */
#include "supervisor/systemd.h"

#include "base/loop.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { FIRST_LISTENER = 3 };

static struct sockaddr_un manager = {.sun_family = AF_UNIX};
static size_t manager_length;
static ev_timer watchdog;

void systemd_notify(const char *state)
{
    if (manager_length == 0)
        return;
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    sendto(fd, state, strlen(state), MSG_NOSIGNAL, (struct sockaddr *)&manager,
           (socklen_t)(offsetof(struct sockaddr_un, sun_path) + manager_length));
}

static void on_watchdog(struct ev_loop *, ev_timer *, int)
{
    systemd_notify("WATCHDOG=1");
}

static long long take_number(const char *variable, long long default_value)
{
    const char *text = getenv(variable);
    long long number = text ? strtoll(text, nullptr, 10) : default_value;
    unsetenv(variable);
    return number;
}

int systemd_open()
{
    const char *path = getenv("NOTIFY_SOCKET");
    if (path && strlen(path) < sizeof manager.sun_path) {
        manager_length = strlen(path);
        memcpy(manager.sun_path, path, manager_length);
        if (*path == '@')
            manager.sun_path[0] = '\0'; /* an abstract name */
    }
    unsetenv("NOTIFY_SOCKET");

    double interval = (double)take_number("WATCHDOG_USEC", 0) / 1e6 / 2;
    if (take_number("WATCHDOG_PID", getpid()) == getpid() && interval > 0) {
        ev_timer_init(&watchdog, on_watchdog, 0, interval);
        ev_timer_start(event_loop, &watchdog);
    }

    unsetenv("LISTEN_FDNAMES");
    long long listeners = take_number("LISTEN_FDS", 0);
    if (take_number("LISTEN_PID", 0) != getpid() || listeners < 1)
        return -1;
    fcntl(FIRST_LISTENER, F_SETFD, FD_CLOEXEC);
    fcntl(FIRST_LISTENER, F_SETFL, O_NONBLOCK);
    return FIRST_LISTENER;
}
