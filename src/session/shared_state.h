/*
 * The memory that a worker shares with its server, which uses it to reply for a worker that has
 * died. Uploaded code can overwrite it, so the server must validate all of it.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum session_end {
    END_NONE,
    END_COMPLETED,
    END_DISCONNECTED,
    END_PROTOCOL_ERROR,
    END_NEXT_SERVER_GONE
};

/* Who may read the client's socket. */
enum socket_reader { READ_BY_WORKER, READ_BY_NOBODY, READ_BY_SERVER };

struct shared_state {
    atomic_int dialect;
    /*
     * The worker sets `replying` and then reads `expired`; the server sets `expired` and then reads
     * `replying`. So either no reply starts, or the server knows that one is in progress.
     */
    atomic_int replying, expired;
    atomic_int in_request;                 /* from a request's first byte until its reply */
    _Atomic int64_t waiting_since_ms;      /* monotonic start of a wait for the client, or 0 */
    atomic_int end;                        /* an enum session_end, set before a normal exit */
    char reason[256];                      /* the error, if the client did not end the session */
    atomic_uint loads, failed_loads;       /* of modules */
    atomic_int has_run, has_failed_to_run; /* a module's function, or a device allocation */
    char last_error[256];                  /* of the last failed load or run */
    char running[256];                     /* the running function and its module */
    char crash[1536];                      /* the lines of a fault's address and backtrace */
    uint64_t fault_address;                /* 0 if unknown */
    atomic_int has_temporary_upload;       /* the data directory may have one */

    /*
     * After reading a complete request, the worker sets `reader` to READ_BY_NOBODY. The server may
     * then read further input, and append it to this structure's file.
     */
    atomic_int reader;
    atomic_uint requests;
    _Atomic uint32_t read_ahead; /* the number of bytes appended */
};
