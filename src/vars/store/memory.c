/* Accounts for memory, and allocates reference-counted blocks. */
#include "vars/store/memory.h"

#include "base/error.h"
#include "os/memory.h"

constexpr size_t BLOCK_ALIGNMENT = 64;
constexpr size_t BLOCK_OVERHEAD = sizeof(struct block) + ALLOCATION_OVERHEAD + BLOCK_ALIGNMENT;

int budget_reserve(struct budget *budget, size_t size)
{
    if (budget->used > budget->limit || size > budget->limit - budget->used)
        return fail("%zu more bytes would exceed the shard's --memory-limit of %zu bytes", size,
                    budget->limit);
    budget->used += size;
    return 0;
}

void budget_release(struct budget *budget, size_t size)
{
    budget->used -= size;
}

static size_t get_block_cost(size_t size)
{
    return MIN(size, SIZE_MAX - BLOCK_OVERHEAD) + BLOCK_OVERHEAD;
}

/* The block's cost must have been reserved. */
static struct block *allocate_block(struct budget *budget, size_t size)
{
    void *data;
    bool is_huge = size >= 2 * HUGE_PAGE_SIZE;
    if (posix_memalign(&data, is_huge ? HUGE_PAGE_SIZE : BLOCK_ALIGNMENT, MAX(size, 1)) != 0) {
        budget_release(budget, get_block_cost(size));
        return fail_null("cannot allocate %zu bytes: out of memory", size);
    }
    if (is_huge)
        prefer_huge_pages(data, size - size % HUGE_PAGE_SIZE);
    struct block *block = NEW(struct block);
    *block = (struct block){budget, size, 1, data};
    return block;
}

struct block *block_create(struct budget *budget, size_t size)
{
    return budget_reserve(budget, get_block_cost(size)) < 0 ? nullptr
                                                            : allocate_block(budget, size);
}

int block_reuse(struct budget *budget, struct block **block, size_t size)
{
    const struct block *old = *block;
    if (old && old->reference_count == 1 && size <= old->size &&
        old->size <= size + size / 4 + KIB(64))
        return 0;
    block_release(block);
    return (*block = block_create(budget, size)) ? 0 : -1;
}

void block_unshare(struct block **block)
{
    struct block *shared = *block;
    if (shared->reference_count == 1)
        return;
    shared->budget->used += get_block_cost(shared->size);
    *block = check_allocation(allocate_block(shared->budget, shared->size));
    memcpy((*block)->data, shared->data, shared->size);
    shared->reference_count--;
}

struct block *block_retain(struct block *block)
{
    block->reference_count++;
    return block;
}

void block_release(struct block **block)
{
    if (*block && --(*block)->reference_count == 0) {
        budget_release((*block)->budget, get_block_cost((*block)->size));
        free((*block)->data);
        free(*block);
    }
    *block = nullptr;
}
