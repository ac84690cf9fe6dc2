/*
 * Determines which parts of the shards, in memory or in files, form one consistent state.
 * Opening a handle, resuming and exporting all use these rules.
 */
#pragma once

#include "vars/protocol/codec.h"

/* The save number of a job's current or final state. */
constexpr int64_t FINAL_SAVE = INT64_MAX;

struct state {
    int64_t job, save, shard_count; /* together, they identify a save */
    int64_t step;
    struct integer_list commit_counts; /* of joint changes, by rank */
    int64_t min_part_step;             /* set only by find_complete_states() */
};

/* What one shard holds. */
struct part {
    struct state state;  /* what it has applied */
    int64_t shard_index; /* -1 for a file that is unusable */
    bool is_async;
    struct integer_list prepared_ranks; /* whose last change is prepared but not committed */
    int64_t ready_count; /* the step's trainers once all have announced its end, otherwise 0 */
    const struct state *same_as; /* the save whose file has the variables, or nullptr */
    const char *path;            /* nullptr unless the part is in a file */
};

struct part_list {
    struct part *items;
    size_t count;
};

struct state_list {
    struct state *items;
    size_t count;
};

/*
 * Finds the states that have a part for every shard, newest first. Of two that differ only in
 * their shard count, the one with `preferred_shard_count` is first. Reorders `parts`.
 */
int find_complete_states(struct part_list parts, int64_t preferred_shard_count,
                         struct state_list *states);
void state_list_clear(struct state_list *states);
#define AUTO_STATE_LIST __attribute__((cleanup(state_list_clear))) struct state_list

/* The step below which no file is needed, because two newer, different steps are complete. */
int64_t get_oldest_needed_step(const struct state_list *states);
/* The first state of the same save as `state`, or nullptr. */
const struct state *find_same_save(const struct state_list *states, const struct state *state);

bool is_same_save(const struct state *a, const struct state *b);
/* Whether the part is at the state, or will be once it has applied its pending changes. */
bool can_reach_state(const struct part *part, const struct state *state);
int64_t get_commit_count(const struct state *state, size_t rank);
