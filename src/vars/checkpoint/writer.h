/* Writes a checkpoint file, in the format that rpcstack-vars(7) specifies. */
#pragma once

#include "vars/store/change.h"

/* Everything is borrowed. */
struct snapshot {
    struct part part;
    const struct store *store;
    /* First the change of each of part.prepared_ranks, and then the gradients of the step. */
    const struct change **changes;
    size_t change_count;
};

/* If part.same_as is set, the file has no variables. Sets errno on failure. */
int checkpoint_write(int fd, const struct snapshot *snapshot);
