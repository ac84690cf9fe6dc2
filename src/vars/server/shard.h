/* The state of one shard: its variables, its job and its checkpoints. */
#pragma once

#include "vars/checkpoint/archive.h"
#include "vars/server/connection.h"

#include <time.h>

struct trainer {
    enum { TRAINER_NOT_JOINED, TRAINER_RUNNING, TRAINER_COMPLETED, TRAINER_DEAD } state;
    struct connection *connection; /* nullptr unless it is connected */
    size_t rank;
    int64_t step;     /* that its barriers have brought it to */
    bool has_arrived; /* at this step's barrier or, in asynchronous mode, at a checkpoint */
    /* What it announces to every shard before it does so at any. */
    enum { INTENT_NONE, INTENT_ARRIVE, INTENT_COMPLETE } intent;
    struct change *prepared_change; /* a joint change that awaits its commit */
    int64_t commit_count;
    int64_t checkpoint_round; /* of the asynchronous checkpoint that it waits in, or -1 */
};

/* One launch of the trainers. All zero means that there is none. */
struct job {
    int64_t id;  /* the same on all shards */
    char *label; /* from the launcher, or nullptr */
    struct trainer *trainers;
    size_t rank_count;
    const struct trainer *first_dead_trainer;
    int64_t event_count; /* of steps and changes */
    int64_t round,
        round_step; /* how often all trainers have arrived, and the step after the last */
    int64_t last_written_save, last_aborted_save; /* or -1 */
    int64_t aborted_save_count;
    bool has_declaration_waiters; /* a request waits for a lower rank's initial value */
    bool may_continue_last_job;   /* its first trainer may be a late rank of the previous job */
};

struct shard {
    bool is_async;
    const char *unavailable_reason; /* why it rejects every request, or nullptr */
    void (*on_first_data)();        /* may be nullptr; cleared when it is called */
    struct connection *connections;
    struct connection *opening_connection; /* the only one that may begin or join a job now */

    struct shard_position position;
    int64_t step;
    struct budget budget;
    struct store store;
    struct relocation *relocations;
    struct job job;

    struct archive archive;
    bool is_modified;      /* since the last checkpoint */
    int64_t restore_count; /* how often it has read a checkpoint */
    struct state *origin;  /* the state that it has read or began the job with, or nullptr */
    bool autosaves;        /* it has no --checkpoint-dir, and saves when it stops */
    int64_t first_job_id;  /* of the job that began with no state */
    struct timespec start_time;
};

/* Leaves the archive closed. `on_progress` may be nullptr. */
void shard_init(struct shard *shard, bool is_async, size_t memory_limit,
                progress_callback *on_progress);
/* Records that the shard is at `state`, which is copied and may be nullptr. */
void shard_set_origin(struct shard *shard, const struct state *state,
                      struct shard_position position);
/* The part borrows from the origin, which must exist. */
struct part shard_get_origin_part(const struct shard *shard);
void shard_notify_data(struct shard *shard);
/* Encodes the reply to the connection's request. Its payload must have been set. Returns 0. */
int shard_send_reply(struct connection *connection, struct reply reply);
