/* Accepts TCP connections, and passes on those that are admitted. */
#pragma once

#include "base/loop.h"
#include "net/admission.h"

struct listener {
    ev_io watcher;
    ev_timer pause_timer;
    struct admission admission;
    double keep_alive;
    void (*on_connection)(int fd); /* takes ownership of a blocking socket */
    double window_start;           /* for rate-limiting the log */
    unsigned error_count;
};

/* `allow` is the --allow list or nullptr. Takes ownership of `fd`. */
int listener_open(struct listener *listener, int fd, const char *allow, double keep_alive,
                  void (*on_connection)(int fd));
void listener_close(struct listener *listener);

/* Logs an error that a peer caused. It is rate-limited, so that no peer can flood the log. */
void listener_log_error(struct listener *listener, const char *message);
