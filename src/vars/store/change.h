/*
 * A declare, send, load or set_rate request. It is validated and its memory is reserved before
 * anything changes, so that it can be committed once every shard has prepared its own part.
 */
#pragma once

#include "vars/store/store.h"

struct change {
    struct request request;
    struct variable *variable; /* nullptr for a declaration, or for a rate on another shard */
    struct block *block;       /* the payload, or nullptr; for a table, the ids and then the rows */
    size_t payload_size;
    size_t row_count, reserved_row_count;
    size_t overhead; /* what the struct and the request count against the memory limit */
    struct change *prev, *next;
};

/*
 * On success, moves a decoded request into the change and zeroes the original. The caller then
 * fills the block, if there is one, and calls change_reserve_rows().
 */
struct change *change_create(struct store *store, struct request *request);
int change_reserve_rows(struct change *change);
/* Adds the rows that are new to the table, after which change_get_row_indices() is complete. */
void change_add_rows(struct change *change);

/* Frees a change that has been applied, and retains a gradient's block for reuse. */
void change_recycle(struct change *change);
/* Frees a change that has not been applied. Accepts nullptr. */
void change_discard(struct change *change);

static inline size_t change_get_rank(const struct change *change)
{
    return (size_t)change->request.rank;
}

static inline const int64_t *change_get_ids(const struct change *change)
{
    return (const int64_t *)change->block->data;
}

static inline char *change_get_rows(const struct change *change)
{
    return change->block->data + change->row_count * sizeof(int64_t);
}

static inline uint32_t *change_get_row_indices(const struct change *change)
{
    return (uint32_t *)(change->block->data + change->payload_size);
}
