/* Evicts memory from the CPUs' data caches, from user mode. */
#pragma once

#include "base/util.h"

#include <sys/uio.h>

/* Evicts the ranges, which must be writable. The `preserved` range stays cached, or is reloaded. */
int flush_cpu_cache(const struct iovec *ranges, size_t range_count, struct iovec preserved);

/* What flush_cpu_cache() does where user mode has no flush instruction: armv7 and riscv64. */
int evict_by_sweep(const struct iovec *ranges, size_t range_count, size_t cache_size);
/* The sum of all cache levels of this thread's CPU in bytes, or a safe default if it is unknown. */
size_t get_total_cache_size();
