/*
 * Measures batches of tuning candidates on the devices of one tracker key. It is exported for
 * rpcstack/tuning/_measurer.py, which mirrors these declarations, and is not a public interface.
 */
#pragma once

#include "client/tuning/batch_request.h"

#include <rpcstack/error.h>

enum measurer_event {
    MEASURER_FINISHED,
    MEASURER_INTERRUPTED,
    MEASURER_DEVICE_FOUND, /* the first device, or the first that shares the caller's processors */
    /* For these, rpcstack_error() has the text. */
    MEASURER_WARNING,
    MEASURER_FAILED,
    MEASURER_UNSUPPORTED_SERVER,
};

struct measurer;

RPCSTACK_API struct measurer *rpcstack_measurer_create(const struct measurer_options *options);
RPCSTACK_API void rpcstack_measurer_destroy(struct measurer *measurer);

/* One batch at a time. The request and all that it points to are borrowed until the batch ends. */
RPCSTACK_API int rpcstack_measurer_begin_batch(struct measurer *measurer,
                                               const struct batch_request *request);
/* Blocks until the next event. Call it again after MEASURER_DEVICE_FOUND or MEASURER_WARNING. */
RPCSTACK_API enum measurer_event rpcstack_measurer_run(struct measurer *measurer);
/* After MEASURER_FINISHED. A failed candidate's time is 0, and it has an error. */
RPCSTACK_API double rpcstack_measurer_get_seconds(const struct measurer *measurer, int index);
RPCSTACK_API const char *rpcstack_measurer_get_error(const struct measurer *measurer, int index);
RPCSTACK_API const char *rpcstack_measurer_get_query_result(const struct measurer *measurer);
/* Releases all devices. */
RPCSTACK_API void rpcstack_measurer_end_batch(struct measurer *measurer);

/* Any thread may call these. */
RPCSTACK_API bool rpcstack_measurer_shares_processors(const struct measurer *measurer);
/* Makes rpcstack_measurer_run() return MEASURER_INTERRUPTED once. */
RPCSTACK_API void rpcstack_measurer_interrupt(struct measurer *measurer);
/* A device that shares the caller's processors is used only while a thread waits for results. */
RPCSTACK_API void rpcstack_measurer_add_waiters(struct measurer *measurer, int change);
