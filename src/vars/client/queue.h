/* Queues a handle's calls for its shards, and waits for them. */
#pragma once

#include "vars/client/handle.h"

constexpr double TIMEOUT_MAX = 1e9; /* keeps deadlines finite */

/* A request to one shard or to all. The queue adds its rank, step, serial, deadline and size. */
struct submission {
    struct request request;   /* borrowed until the submission returns */
    struct call call;         /* the template of each shard's call */
    struct shard_link *shard; /* nullptr means every shard */
    double timeout;           /* 0 means the handle's */
    /* Optional. Adapts a copy of the templates to one shard. */
    void (*specialize)(struct call *, struct request *);
    /* If it goes to several shards, it takes effect on all or on none. */
    bool is_atomic;
    /* Optional, for an atomic one. Sent once all shards have accepted it. */
    enum operation commit_operation;
};

/* If memory is exhausted, the handle fails permanently. */
int submit_request(rpcstack_vars *vars, const struct submission *submission);
/* Waits for every outstanding call, and reports the first that failed since the last wait. */
int wait_for_calls(rpcstack_vars *vars);

/* The latest reply of each shard. */
struct reply_set {
    struct reply *items;
    size_t count;
};

/* Submits the request to one shard or to all, waits, and replaces those shards' replies. */
int query_shards(rpcstack_vars *vars, struct shard_link *shard, struct request request,
                 double timeout, struct reply_set *replies);
void reply_set_clear(struct reply_set *replies);
#define AUTO_REPLY_SET __attribute__((cleanup(reply_set_clear))) struct reply_set

/* Records a batch barrier that names this shard. Returns 1 once every shard has been named. */
int record_partial_barrier(struct shard_link *shard);

/* With no endpoint, *shard is the one that `dense_name` hashes to, or nullptr if that is nullptr.
 */
int select_shard(rpcstack_vars *vars, const char *endpoint, const char *dense_name,
                 struct shard_link **shard);
int check_timeout(double timeout);
/* Fails, without locking, in a process that was forked from the handle's owner. */
int lock_handle(rpcstack_vars *vars);
