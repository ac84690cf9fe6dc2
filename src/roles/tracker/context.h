/* The whole state of one tracker. */
#pragma once

#include "net/listener.h"
#include "roles/tracker/drain_store.h"
#include "roles/tracker/history.h"

/* All zero is an empty tracker. */
struct tracker {
    struct listener listener; /* also rate-limits the errors that peers can cause */
    struct peer *peers;
    struct queue_table queues;
    struct registry registry;
    struct drain_store drains;
    struct history history;
    json_int_t outcome_counts[OUTCOME_COUNT];
};
