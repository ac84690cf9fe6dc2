/* 128 bits of xxHash, in hexadecimal. */
#include "base/digest.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

static struct digest format_digest(XXH128_hash_t hash)
{
    struct digest digest;
    snprintf(digest.text, sizeof digest.text, "%016" PRIx64 "%016" PRIx64, hash.high64, hash.low64);
    return digest;
}

struct digest digest_compute(const void *data, size_t size)
{
    return format_digest(XXH3_128bits(data, size));
}

int digest_compute_file(const char *path, struct digest *digest, uint64_t *size)
{
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return -1;
    XXH3_state_t state = {};
    XXH3_128bits_reset(&state);
    char block[KIB(64)];
    ssize_t bytes_read;
    for (*size = 0; (bytes_read = read(file, block, sizeof block)) > 0; *size += (size_t)bytes_read)
        XXH3_128bits_update(&state, block, (size_t)bytes_read);
    *digest = format_digest(XXH3_128bits_digest(&state));
    return (int)bytes_read;
}
