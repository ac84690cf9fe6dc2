/* Shard placement and initial values depend on these hashes, so they must never change. */
#pragma once

#include "base/util.h"

/* The finalizer of SplitMix64, which is a bijection. */
static inline uint64_t hash_u64(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

static inline uint64_t hash_name(const char *name)
{
    uint64_t hash = 0;
    while (*name)
        hash = hash_u64(hash + (unsigned char)*name++);
    return hash;
}

static inline size_t get_shard_of_name(const char *name, size_t shard_count)
{
    return (size_t)(hash_name(name) % shard_count);
}

static inline size_t get_shard_of_id(int64_t id, size_t shard_count)
{
    return (size_t)((uint64_t)id % shard_count);
}
