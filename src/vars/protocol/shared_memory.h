/*
 * Memory that a trainer shares with a shard on the same host. A payload that fits passes through it
 * with two copies; loopback TCP costs about four times as much.
 */
#pragma once

#include "base/util.h"

constexpr size_t SHARED_MEMORY_SIZE = MIB(32);
enum { SHARED_MEMORY_SECRET_SIZE = 33 };

struct shared_memory_offer {
    int64_t pid, fd;
    const char *secret;
};

/* For the trainer. Fills in `secret` and *fd, which must stay open until the shard has attached. */
char *shared_memory_create(char secret[SHARED_MEMORY_SECRET_SIZE], int *fd);
/* For the shard. Returns nullptr unless the offer describes a process that it can inspect. */
char *shared_memory_attach(const struct shared_memory_offer *offer);
void shared_memory_unmap(char **memory);

/* mempcpy(), for a source or destination in shared memory. */
char *shared_memory_copy(char *destination, const char *source, size_t size);
