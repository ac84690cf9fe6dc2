/* The process's event loop. */
#pragma once

#include "base/util.h"

#include <ev.h>

extern struct ev_loop *event_loop;

/*
 * Creates a new loop, also in a forked child. EVBACKEND_POLL suits few descriptors, and those
 * shared with other processes, which epoll keeps reporting after close. EVBACKEND_EPOLL suits
 * thousands.
 */
void loop_open(unsigned backend);

/* Runs until loop_finish(), and returns its status. */
int loop_run();
void loop_finish(int status);

/* For a peer that usually replies within microseconds: the loop polls before it next sleeps. */
void loop_start_spinning();

/* Sets the events of an initialised watcher. 0 stops it. */
void io_watch(ev_io *watcher, int events);

/* (Re)starts a timer that fires once. */
void timer_arm(ev_timer *timer, double seconds);
