/*
 * Reads or writes a standard stream in a thread. Other processes share the stream, so it cannot be
 * made non-blocking, and a stalled one must delay neither signals nor the other streams.
 */
#pragma once

#include "base/util.h"

#include <semaphore.h>
#include <stdatomic.h>

/* It must have static storage, because the thread may still be blocked when the process exits. */
struct stream_thread {
    int fd;        /* read if it is standard input, else written */
    int wakeup_fd; /* signalled whenever is_busy is cleared */

    atomic_bool is_busy; /* while it is set, the members below belong to the thread */
    bool peeks;          /* a read does not consume the input */
    char *data;
    size_t size; /* a read replaces it with the number of bytes, which is 0 at the end */
    int error;   /* an errno value, or 0 */

    bool is_started;
    sem_t has_request;
};

/* Starts one read, or a complete write. */
int stream_thread_submit(struct stream_thread *stream, char *data, size_t size);
