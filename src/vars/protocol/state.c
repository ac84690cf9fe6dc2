/* Groups parts into states. */
#include "vars/protocol/state.h"

#include "base/error.h"

/* Compares two lists of keys lexicographically. */
static int compare_keys(const int64_t *a, const int64_t *b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (a[i] != b[i])
            return a[i] < b[i] ? -1 : 1;
    return 0;
}

static int compare_by_save_and_shard(const void *left, const void *right)
{
    const struct part *a = left, *b = right;
    return compare_keys(
        (int64_t[]){a->state.job, a->state.save, a->state.shard_count, a->shard_index},
        (int64_t[]){b->state.job, b->state.save, b->state.shard_count, b->shard_index}, 4);
}

bool is_same_save(const struct state *a, const struct state *b)
{
    return a->job == b->job && a->save == b->save && a->shard_count == b->shard_count;
}

const struct state *find_same_save(const struct state_list *states, const struct state *state)
{
    for (size_t i = 0; i < states->count; i++)
        if (is_same_save(&states->items[i], state))
            return &states->items[i];
    return nullptr;
}

int64_t get_commit_count(const struct state *state, size_t rank)
{
    return rank < state->commit_counts.count ? state->commit_counts.items[rank] : 0;
}

static bool has_prepared_change(const struct part *part, size_t rank)
{
    for (size_t i = 0; i < part->prepared_ranks.count; i++)
        if (part->prepared_ranks.items[i] == (int64_t)rank)
            return true;
    return false;
}

static bool is_predecessor(int64_t value, int64_t target)
{
    return value < target && value + 1 == target;
}

bool can_reach_state(const struct part *part, const struct state *state)
{
    if (!is_same_save(&part->state, state))
        return false;
    for (size_t rank = 0; rank < state->commit_counts.count; rank++) {
        int64_t count = get_commit_count(&part->state, rank),
                target = get_commit_count(state, rank);
        if (count != target && !(is_predecessor(count, target) && has_prepared_change(part, rank)))
            return false;
    }
    return part->is_async || part->state.step == state->step ||
           (part->ready_count > 0 && is_predecessor(part->state.step, state->step));
}

/* Whatever one part has applied, all must apply, so the state is their maximum. */
static int merge_parts(const struct part *parts, size_t part_count, struct state *state)
{
    const struct state *first = &parts->state;
    *state =
        (struct state){first->job, first->save, first->shard_count, .min_part_step = INT64_MAX};
    size_t rank_count = 0;
    for (size_t i = 0; i < part_count; i++) {
        state->step = MAX(state->step, parts[i].state.step);
        state->min_part_step = MIN(state->min_part_step, parts[i].state.step);
        rank_count = MAX(rank_count, parts[i].state.commit_counts.count);
    }
    int64_t *counts = calloc(rank_count + 1, sizeof *counts);
    if (!counts)
        return fail_out_of_memory();
    for (size_t i = 0; i < part_count; i++)
        for (size_t rank = 0; rank < parts[i].state.commit_counts.count; rank++)
            counts[rank] = MAX(counts[rank], get_commit_count(&parts[i].state, rank));
    state->commit_counts = (struct integer_list){counts, rank_count};
    return 0;
}

static bool covers_all_shards(const struct part *sorted_parts, size_t part_count,
                              const struct state *state)
{
    int64_t next_shard = 0;
    for (size_t i = 0; i < part_count; i++)
        next_shard +=
            sorted_parts[i].shard_index == next_shard && can_reach_state(&sorted_parts[i], state);
    return next_shard > 0 && next_shard == state->shard_count;
}

static void insert_newest_first(struct state_list *states, const struct state *state,
                                int64_t preferred_shard_count)
{
    size_t index = 0;
    for (; index < states->count; index++) {
        const struct state *other = &states->items[index];
        int order = compare_keys((int64_t[]){state->step, state->job, state->save},
                                 (int64_t[]){other->step, other->job, other->save}, 3);
        if (order > 0 || (order == 0 && state->shard_count == preferred_shard_count))
            break;
    }
    memmove(states->items + index + 1, states->items + index,
            (states->count++ - index) * sizeof *state);
    states->items[index] = *state;
}

int find_complete_states(struct part_list parts, int64_t preferred_shard_count,
                         struct state_list *states)
{
    *states = (struct state_list){calloc(parts.count + 1, sizeof(struct state))};
    if (!states->items)
        return fail_out_of_memory();
    qsort(parts.items, parts.count, sizeof *parts.items, compare_by_save_and_shard);
    for (size_t start = 0, end = 0; start < parts.count; start = end) {
        while (end < parts.count &&
               is_same_save(&parts.items[start].state, &parts.items[end].state))
            end++;
        struct state state;
        if (merge_parts(parts.items + start, end - start, &state) < 0)
            return -1;
        if (covers_all_shards(parts.items + start, end - start, &state))
            insert_newest_first(states, &state, preferred_shard_count);
        else
            free(state.commit_counts.items);
    }
    return 0;
}

void state_list_clear(struct state_list *states)
{
    for (size_t i = 0; i < states->count; i++)
        free(states->items[i].commit_counts.items);
    free(states->items);
    *states = (struct state_list){};
}

int64_t get_oldest_needed_step(const struct state_list *states)
{
    int64_t needed_step = INT64_MAX;
    for (size_t i = 0; i < states->count; i++) {
        needed_step = MIN(needed_step, states->items[i].min_part_step);
        if (states->items[i].step < states->items[0].step)
            return needed_step;
    }
    return 0;
}
