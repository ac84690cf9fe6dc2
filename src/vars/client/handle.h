/* The state of a handle on the variable service. */
#pragma once

#include <rpcstack/vars.h>

#include "base/spin.h"
#include "vars/protocol/frame_reader.h"
#include "vars/protocol/messages.h"

#include <poll.h>
#include <pthread.h>
#include <sys/uio.h>

/* One request to one shard, from its submission to its reply. */
struct call {
    struct iovec payload[2], reply_payload; /* borrowed, or within `owned_memory` */
    /* Optional. Runs on the driving thread, without the lock, and may move from the reply. */
    int (*on_reply)(struct call *, struct reply *);
    void *context;
    struct reply *replies; /* optional; by shard, and it receives error replies too */
    void *owned_memory;
    double deadline;
    /* Unless 0, the call is not sent until every call up to this serial has ended on every shard.
     */
    int64_t prerequisite_serial;
    bool is_joint;       /* it is one shard's part of a change or an announcement */
    bool is_irrevocable; /* if a shard rejects it, the handle fails; otherwise it is withdrawn */

    /* Set when it is queued. */
    struct shard_link *shard;
    enum operation operation; /* for error messages */
    char name[VARS_NAME_MAX + 1];
    int64_t serial;
    struct buffer header;
    struct request
        *unencoded_request; /* a set_rate that waits for its order; freed with the call */
    char *shared_payload, *shared_reply_payload; /* in the shared memory, or nullptr */
    bool defers_copy; /* its submission sends from the caller's memory, and copies only the rest */
    struct call *next;
};

/* The connection to one shard. */
struct shard_link {
    rpcstack_vars *vars;
    char *endpoint;
    char *shared_memory;

    /* Guarded by the handle's lock. */
    struct call *oldest_call, *newest_call;
    struct call *unsent_call; /* the first that has not been completely written */
    char fatal_error[256];    /* or empty */
    int64_t step;
    bool has_partial_barrier;  /* a batch barrier has named it, but not yet every other shard */
    bool sends_inline;         /* the newly queued calls are small, and nothing precedes them */
    size_t shared_memory_used; /* since the last time that no call was outstanding */

    /* Used only by the driving thread. */
    struct frame_reader reader;
    struct iovec unwritten[3]; /* of `unsent_call`; all empty until its writing starts */
    struct reply reply;
    bool has_reply_header; /* `reply` is valid, and its payload is being read */
    double last_deadline_check_time;
};

struct driver {
    pthread_t thread;
    pthread_cond_t has_work, was_released;
    int wakeup_fd;
    struct pollfd *poll_fds; /* the shards' sockets and then wakeup_fd; nullptr until started */
    struct spin spin;
    bool is_acquired, is_stopping;
};

struct rpcstack_vars {
    int rank, rank_count;
    double timeout;
    struct shard_link *shards;
    size_t shard_count;
    bool is_observer, is_async;
    pid_t owner_pid;

    /* Used only by the driving thread. */
    double rate_order; /* for the next set_rate */
    struct retained_offsets *retained_offsets;

    pthread_mutex_t lock; /* guards the members below */
    struct driver driver;
    bool copies_inputs;
    size_t outstanding_count;
    int64_t last_serial, last_withdrawn_serial;
    char first_error[KIB(4)]; /* since the last wait, or empty */
};

static inline size_t get_shard_index(const struct shard_link *shard)
{
    return (size_t)(shard - shard->vars->shards);
}
