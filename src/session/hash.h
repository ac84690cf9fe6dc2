/* A counter-based random number generator, for filling tensors. */
#pragma once

#include <stdint.h>

/* Each element is independent of the previous one, so fill loops vectorize. */
static inline uint32_t hash_u32(uint32_t x)
{
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}
