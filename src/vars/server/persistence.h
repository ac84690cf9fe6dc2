/* Moves a shard's state to and from its checkpoints. */
#pragma once

#include "vars/server/shard.h"

/* Reads the state that the first job will probably request. Returns whether there is one. */
int shard_resume(struct shard *shard);
/* Ends the job, and reads a saved state for the given position. */
int shard_restore(struct shard *shard, const struct state *state, struct shard_position position);
int shard_save(struct shard *shard, const struct snapshot *snapshot);
/* Saves the current state as the shard stops, or logs what is discarded. */
int shard_save_at_stop(struct shard *shard);
