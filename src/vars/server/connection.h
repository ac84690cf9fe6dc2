/*
 * A client's connection. Its requests are answered in order, so one that must wait only stops the
 * reading, and needs neither a thread nor a queue.
 */
#pragma once

#include "base/loop.h"
#include "vars/protocol/frame_reader.h"
#include "vars/protocol/messages.h"
#include "vars/store/memory.h"

#include <sys/uio.h>

struct connection {
    struct shard *shard;
    struct trainer *trainer; /* nullptr until it has joined, and for an observer */
    struct hello hello;      /* valid if has_hello; it owns the label, and has no offer */
    bool has_hello, is_observer;
    int64_t restore_count; /* the shard's, when this connection joined */
    double clock_offset;   /* from the client's clock to the shard's */
    char *shared_memory;

    /* For the current request. */
    struct request request; /* zero once it has been moved into `change` */
    struct block *payload;  /* the destination of the payload; nullptr discards it */
    struct change *change;
    struct buffer reply_header; /* empty until the reply has been set */
    struct block *reply_payload;
    size_t reply_payload_size;
    struct block *payload_cache, *reply_payload_cache; /* for reuse by later requests */

    /* The rest is private to serve.c. */
    enum { STAGE_READ_HEADER, STAGE_WAIT, STAGE_READ_PAYLOAD, STAGE_WRITE_REPLY } stage;
    const struct handler *handler; /* nullptr once the request has been rejected */
    uint64_t payload_size;
    const char *shared_payload; /* nullptr if the payload comes through the socket */
    ev_io socket_watcher;
    ev_timer timer;
    struct frame_reader reader;
    struct iovec unwritten[2];
    struct connection *prev, *next;
};

/* The range of the shared memory at `offset`, or nullptr if the socket must be used. */
char *connection_get_shared_range(const struct connection *connection,
                                  struct optional_integer offset, uint64_t size);
/* Makes the first `size` bytes of the block the reply's payload. */
void connection_set_reply_payload(struct connection *connection, struct block *block, size_t size);
/* Returns memory for the reply's payload, which the caller fills. */
char *connection_allocate_reply_payload(struct connection *connection, struct budget *budget,
                                        size_t size);
/* Retries every waiting request of the list, after the current request. */
void connections_wake(struct connection *connections);
