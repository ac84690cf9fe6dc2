/* Signals, read from a signalfd. */
#include "os/signals.h"

#include "base/error.h"

#include <sys/signalfd.h>
#include <sys/wait.h>

static struct {
    ev_io signals;
    signal_handler *on_signal;
    exit_handler *on_exit;
} state;

int signal_fd_open(const sigset_t *signals)
{
    sigprocmask(SIG_BLOCK, signals, nullptr);
    int fd = signalfd(-1, signals, SFD_CLOEXEC | SFD_NONBLOCK);
    return fd < 0 ? fail("cannot watch signals: %m") : fd;
}

struct signal_event signal_fd_read(int signal_fd)
{
    struct signalfd_siginfo info;
    if (read(signal_fd, &info, sizeof info) != sizeof info)
        return (struct signal_event){};
    return (struct signal_event){(int)info.ssi_signo, info.ssi_code == SI_KERNEL};
}

static void on_signals(struct ev_loop *, ev_io *watcher, int)
{
    struct signal_event event = signal_fd_read(watcher->fd);
    if (event.number != SIGCHLD) {
        if (event.number)
            state.on_signal(event.number, event.is_from_terminal);
        return;
    }
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        if (state.on_exit)
            state.on_exit(pid, status);
}

int watch_signals(const int *signals, signal_handler *on_signal, exit_handler *on_exit)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    for (; *signals; signals++)
        sigaddset(&set, *signals);
    signal(SIGCHLD, SIG_DFL); /* if inherited as ignored, the kernel would discard exit statuses */
    int fd = signal_fd_open(&set);
    if (fd < 0)
        return -1;
    state.on_signal = on_signal;
    state.on_exit = on_exit;
    ev_io_init(&state.signals, on_signals, fd, EV_READ);
    ev_set_priority(&state.signals, EV_MAXPRI);
    ev_io_start(event_loop, &state.signals);
    return 0;
}
