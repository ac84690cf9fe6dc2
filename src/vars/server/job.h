/* Tracks a shard's trainers, and advances its step. */
#pragma once

#include "vars/server/shard.h"

void job_begin(struct shard *shard, int64_t id, size_t rank_count, const char *label);
/* Ends the job, and discards every change that it has not applied. */
void job_end(struct shard *shard);
/* Applies the pending changes that `state` includes, and discards the others. */
void job_recover_to_state(struct shard *shard, const struct state *state);

/* The shard's current state and pending changes, as save number `save`. */
struct snapshot job_create_snapshot(const struct shard *shard, int64_t save);
void snapshot_clear(struct snapshot *snapshot);
#define AUTO_SNAPSHOT __attribute__((cleanup(snapshot_clear))) struct snapshot

bool job_has_connected_trainer(const struct job *job);
/* `commit_count` is the rank's highest on any shard, which decides a change left prepared. */
void job_add_trainer(struct connection *connection, size_t rank, int64_t commit_count);
void job_remove_connection(struct connection *connection);

/* Takes ownership of the change. */
int job_apply_change(struct shard *shard, struct change *change);
int job_commit_change(struct shard *shard, struct trainer *trainer);
void job_discard_prepared_change(struct trainer *trainer);

void job_end_trainer_step(struct shard *shard, struct trainer *trainer, int64_t step);
void job_record_arrival(struct shard *shard, struct trainer *trainer);
void job_complete_trainer(struct shard *shard, struct trainer *trainer);

/* Fails if this step needs a trainer that has died. */
int job_check_trainers_alive(const struct shard *shard);
/* Sets an error message that lists the ranks that have not arrived. */
void job_report_missing_ranks(const struct shard *shard);
