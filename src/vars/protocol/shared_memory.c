/* Creates, maps and copies the memory that a trainer and a shard share. */
#include "vars/protocol/shared_memory.h"

#include "os/memory.h"

#include <stdio.h>
#include <sys/mman.h>

constexpr size_t CHUNK_SIZE = KIB(128);
constexpr size_t SMALL_CHUNK_SIZE = KIB(2);
#define NAME_PREFIX "rpcstack-vars-"

char *shared_memory_create(char secret[SHARED_MEMORY_SECRET_SIZE], int *fd)
{
    char name[sizeof NAME_PREFIX + SHARED_MEMORY_SECRET_SIZE];
    if (try_generate_random_hex(secret, SHARED_MEMORY_SECRET_SIZE) < 0)
        return nullptr;
    snprintf(name, sizeof name, NAME_PREFIX "%s", secret);
    *fd = create_sealed_file(name, SHARED_MEMORY_SIZE);
    return *fd < 0 ? nullptr : map_shared(*fd, SHARED_MEMORY_SIZE);
}

/* A remote peer can name any local process, but cannot know the secret in its file's name. */
char *shared_memory_attach(const struct shared_memory_offer *offer)
{
    AUTO_FREE char *name = format_string(NAME_PREFIX "%s", offer->secret);
    AUTO_CLOSE int fd =
        open_sealed_file((pid_t)offer->pid, (int)offer->fd, name, SHARED_MEMORY_SIZE);
    return fd < 0 ? nullptr : map_shared(fd, SHARED_MEMORY_SIZE);
}

/*
 * At CHUNK_SIZE, memcpy() overwrites whole cache lines without first fetching them from the peer's
 * CPU, which is five times as fast if the two CPUs share no cache.
 *
 * On Zen 3 that method is twelve times slower if the destination is just after the source modulo
 * the page size, as a large array from malloc() is. memcpy() avoids it at SMALL_CHUNK_SIZE.
 */
char *shared_memory_copy(char *destination, const char *source, size_t size)
{
    size_t page_distance = ((uintptr_t)destination - (uintptr_t)source) % KIB(4);
    size_t chunk_size = page_distance > 0 && page_distance < 32 ? SMALL_CHUNK_SIZE : CHUNK_SIZE;
    for (size_t offset = 0; offset < size; offset += chunk_size)
        destination = mempcpy(destination, source + offset, MIN(chunk_size, size - offset));
    return destination;
}

void shared_memory_unmap(char **memory)
{
    if (*memory)
        munmap(*memory, SHARED_MEMORY_SIZE);
    *memory = nullptr;
}
