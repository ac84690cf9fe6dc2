/* Runs the measurement scheduler for one batch: does its I/O, and explains every wait. */
#pragma once

#include "client/tracker/lease_queue.h"
#include "client/tuning/farm.h"
#include "client/tuning/output_classes.h"
#include "tuning/scheduler.h"

enum driver_state {
    DRIVER_MEASURING,
    DRIVER_RELEASING, /* the results are final, but grants may be on their way */
    DRIVER_FINISHED,
    DRIVER_FAILED,
    DRIVER_UNSUPPORTED,
};

struct driver {
    struct farm *farm;
    const struct batch_request *request;
    struct scheduler *scheduler;
    enum driver_state state;
    char error_message[KIB(2)];
    struct buffer warnings; /* NUL-terminated strings, which the caller consumes */
    char *query_result;

    struct lease_queue queue;
    struct lease *leases;
    struct pollfd *pollfds;
    size_t lease_count;
    struct output_classes output_classes;

    int open_failure_count; /* since a session last opened */
    bool was_server_unsupported;
    char open_error[KIB(1)];
    double request_time, progress_time, wait_warning_time, release_time;
};

/* The driver must be closed even if this fails. */
int driver_open(struct driver *driver, struct farm *farm, const struct batch_request *request);
void driver_close(struct driver *driver);
/* Makes the scheduler's decisions, then waits briefly for I/O or `wakeup_fd`, and handles it. */
void driver_step(struct driver *driver, int wakeup_fd);
