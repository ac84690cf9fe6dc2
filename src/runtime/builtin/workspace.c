/* Each thread's cache of workspace blocks. */
#include "runtime/builtin/workspace.h"

#include "base/error.h"

#include <dlpack/dlpack.h>

enum { ALIGNMENT = 128 };

struct block {
    struct block *next;
    size_t size;
    alignas(ALIGNMENT) char memory[];
};

static thread_local struct block *free_blocks; /* in ascending order of size */

void *workspace_allocate(int device_type, int, uint64_t size, int, int)
{
    if (device_type != kDLCPU)
        return fail_null("the built-in runtime has workspace memory only on the CPU");
    for (struct block **link = &free_blocks; *link; link = &(*link)->next) {
        struct block *block = *link;
        if (block->size < size && block->next)
            continue;
        *link = block->next;
        if (block->size >= size)
            return block->memory;
        free(block); /* replacing the largest block bounds the number of blocks */
        break;
    }
    struct block *block;
    if (size > SIZE_MAX / 2 ||
        posix_memalign((void **)&block, ALIGNMENT, sizeof *block + (size_t)size))
        return fail_null("cannot allocate %ju bytes of workspace memory: out of memory",
                         (uintmax_t)size);
    block->size = (size_t)size;
    return block->memory;
}

int workspace_free(int, int, void *memory)
{
    struct block *block = CONTAINER_OF(memory, struct block, memory), **link = &free_blocks;
    while (*link && (*link)->size < block->size)
        link = &(*link)->next;
    block->next = *link;
    *link = block;
    return 0;
}
