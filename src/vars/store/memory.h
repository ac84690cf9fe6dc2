/* Allocations that count against a memory limit. */
#pragma once

#include "base/util.h"

/* An estimate of what malloc() adds to an allocation for its header and alignment. */
constexpr size_t ALLOCATION_OVERHEAD = 24;

struct budget {
    size_t limit, used; /* in bytes */
};

int budget_reserve(struct budget *budget, size_t size);
void budget_release(struct budget *budget, size_t size);

/* Copy-on-write: a reply shares a value's block while it is sent, and an update then copies it. */
struct block {
    struct budget *budget;
    size_t size, reference_count;
    char *data;
    struct block *next; /* in a free list */
};

struct block *block_create(struct budget *budget, size_t size);
/* Makes *block an unshared block of at least `size` bytes, with undefined contents. */
int block_reuse(struct budget *budget, struct block **block, size_t size);
/* Copies *block if it is shared. This may exceed the limit, so that an update cannot fail. */
void block_unshare(struct block **block);
struct block *block_retain(struct block *block);
/* Sets *block to nullptr, which it may already be. */
void block_release(struct block **block);
