/* What a measurer knows about its devices, and keeps across sessions and batches. */
#pragma once

#include "client/tuning/batch_request.h"
#include "net/address.h"
#include "protocol/tvm/measure.h"

#include <stdatomic.h>

struct known_device {
    struct label address;
    struct measure_host host;
    double relative_time; /* against the fastest device */
    bool is_connected, is_fault_reported, shares_processors;
    int scheduler_index; /* in the current batch, or -1 */
};

struct farm {
    struct measurer_options options;
    struct known_device *devices;
    int device_count;
    int service_count;           /* the tracker's latest count, or -1 */
    double session_warning_time; /* before which a failed session is not reported again */
    atomic_bool shares_processors;
    atomic_int waiter_count;
};

/* Returns the index of the device that a new session has reached, adding it if needed, or -1. */
int farm_identify_device(struct farm *farm, const struct label *address,
                         const struct measure_host *host);
/* Whether the device may run on a processor that this thread may run on. */
bool shares_processors(const struct measure_host *host);
