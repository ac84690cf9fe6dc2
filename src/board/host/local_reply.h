/*
 * Most requests of a tuning trial have a predictable reply: freeing, removing, and looking up the
 * session's built-in functions. The host replies to those itself, which saves a round trip to the
 * board. The board still executes, in order, the requests that have side effects.
 */
#pragma once

#include "protocol/tvm/dialect.h"

enum reply_mode {
    REPLY_FROM_BOARD,
    REPLY_LOCAL_AND_FORWARD, /* the board executes the request, and its reply is discarded */
    REPLY_LOCAL_ONLY,
};

/* Zero-initialise it for each session. */
struct local_reply_state {
    bool is_initialised; /* and does not hop to another server */
    /* A direct-mapped cache of live handles. Freeing any other handle might be an error. */
    struct live_handle {
        uint64_t handle;
        bool is_memory;
    } live_handles[256];
};

/* Takes one complete request. Appends the reply, unless it returns REPLY_FROM_BOARD. */
enum reply_mode local_reply_create(struct local_reply_state *state, enum dialect dialect,
                                   bool is_first, const char *packet, size_t size,
                                   struct buffer *reply);
/* These take the start of a request that went to the board, and a complete short reply. */
void local_reply_record_request(struct local_reply_state *state, const char *start, size_t size);
void local_reply_record_reply(struct local_reply_state *state, enum dialect dialect,
                              int32_t request, const char *packet, size_t size);
