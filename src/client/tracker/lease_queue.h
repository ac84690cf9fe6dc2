/* Keeps lease requests pending at the tracker, and polls the status of their key. */
#pragma once

#include "client/tracker/messages.h"
#include "client/tracker/tracker_client.h"

enum lease_wait_cause {
    WAIT_FOR_STATUS, /* the tracker has not answered yet */
    WAIT_FOR_TRACKER,
    WAIT_FOR_UNKNOWN_KEY,
    WAIT_FOR_BUSY_DEVICES,
};

struct lease_queue {
    struct endpoint tracker;
    const char *key;
    int priority;
    /* The grant is borrowed. */
    void (*on_grant)(struct lease_queue *queue, const struct lease_grant *grant);

    int device_count; /* in service, or -1 until the tracker has answered */
    enum lease_wait_cause wait_cause;
    char wait_reason[KIB(1)]; /* why a request is not granted, for the user */

    struct tracker_client requests, status;
    int request_count;
    bool is_cancelling, is_status_pending, uses_summary;
    double reconnect_time, cancel_time, status_time;
};

enum { LEASE_QUEUE_POLLFD_COUNT = 2 };

/* The first four members must be set. */
void lease_queue_open(struct lease_queue *queue);
void lease_queue_close(struct lease_queue *queue);

/* Adds requests until `count` are pending. */
void lease_queue_request(struct lease_queue *queue, int count);
/* Withdraws all requests. Grants that were already sent still arrive, while request_count > 0. */
void lease_queue_cancel(struct lease_queue *queue);

void lease_queue_get_pollfds(const struct lease_queue *queue, struct pollfd *entries);
/* Call it after each poll(), and a few times a second. */
void lease_queue_advance(struct lease_queue *queue, const struct pollfd *entries);
