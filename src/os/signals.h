/*
 * Signals as events of the loop. They stay blocked, and no handler is ever installed, so a forked
 * child inherits none of libev's global state, and no signal can be lost around a fork.
 */
#pragma once

#include "base/loop.h"

#include <signal.h>

typedef void signal_handler(int signal, bool from_terminal);
typedef void exit_handler(pid_t pid, int wait_status);

struct signal_event {
    int number; /* 0 if no signal is pending */
    bool is_from_terminal;
};

/* For a process without the loop. Blocks the signals, and returns a descriptor to poll. */
int signal_fd_open(const sigset_t *signals);
struct signal_event signal_fd_read(int signal_fd);

/* Handles the 0-terminated list of signals, and reaps every child that exits. */
int watch_signals(const int *signals, signal_handler *on_signal, exit_handler *on_exit);
