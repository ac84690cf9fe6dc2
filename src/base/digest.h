/* Content hashes. They identify files and detect corruption, but are not cryptographic. */
#pragma once

#include "base/util.h"

struct digest {
    char text[33];
};

struct digest digest_compute(const void *data, size_t size);
/* Sets errno on failure. */
int digest_compute_file(const char *path, struct digest *digest, uint64_t *size);
