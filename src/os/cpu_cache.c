/* Flushes cache lines by instruction, or displaces them by reading a larger buffer. */
#include "os/cpu_cache.h"

#include "base/error.h"

#include <sched.h>

enum { LINE_SIZE_MIN = 32 }; /* a Cortex-A9's */
/* With random replacement, a line survives a sweep of n cache sizes with probability exp(-n). */
enum { SWEEP_FACTOR = 4 };
/* Many boards list no cache in sysfs, or only level 1. 4 MiB is the largest level 2 of armv7. */
constexpr size_t PLAUSIBLE_CACHE_SIZE_MIN = KIB(256);
constexpr size_t DEFAULT_CACHE_SIZE = MIB(4);

size_t get_total_cache_size()
{
    size_t total = 0;
    int cpu = sched_getcpu();
    for (int index = 0;; index++) {
        AUTO_FREE char *path =
            format_string("/sys/devices/system/cpu/cpu%d/cache/index%d/size", cpu, index);
        AUTO_FREE char *kibibytes = read_file(path, &(size_t){0});
        if (!kibibytes)
            return total < PLAUSIBLE_CACHE_SIZE_MIN ? DEFAULT_CACHE_SIZE : total;
        total += KIB(strtoul(kibibytes, nullptr, 10));
    }
}

static void load_lines(struct iovec range)
{
    const volatile char *bytes = range.iov_base;
    for (size_t offset = 0; offset < range.iov_len; offset += LINE_SIZE_MIN)
        (void)bytes[offset];
}

/* A store invalidates the copies in other cores' private caches, which a sweep cannot reach. */
static void rewrite_lines(struct iovec range)
{
    volatile char *bytes = range.iov_base;
    for (size_t offset = 0; offset < range.iov_len; offset += LINE_SIZE_MIN)
        bytes[offset] = bytes[offset];
    if (range.iov_len > 0) /* an unaligned range ends in one more line */
        bytes[range.iov_len - 1] = bytes[range.iov_len - 1];
}

int evict_by_sweep(const struct iovec *ranges, size_t range_count, size_t cache_size)
{
    static struct iovec buffer;
    size_t sweep_size = SWEEP_FACTOR * cache_size;
    if (buffer.iov_len < sweep_size) {
        free(buffer.iov_base);
        buffer = (struct iovec){malloc(sweep_size)};
        if (!buffer.iov_base)
            return fail("cannot allocate %zu bytes to flush the CPU's cache: out of memory",
                        sweep_size);
        buffer.iov_len = sweep_size;
        memset(buffer.iov_base, 1, sweep_size); /* untouched pages all map to the zero page */
    }
    for (size_t i = 0; i < range_count; i++)
        rewrite_lines(ranges[i]);
    load_lines(buffer);
    return 0;
}

#if defined(__x86_64__) || defined(__aarch64__)
static void flush_lines(const char *start, size_t size)
{
#ifdef __x86_64__
    for (const char *line = start - (uintptr_t)start % 64; line < start + size; line += 64)
        __builtin_ia32_clflush(line);
#else
    uint64_t cache_type;
    __asm__ volatile("mrs %0, ctr_el0" : "=r"(cache_type));
    size_t step = (size_t)4 << (cache_type >> 16 & 15);
    for (const char *line = start - (uintptr_t)start % step; line < start + size; line += step)
        __asm__ volatile("dc civac, %0" : : "r"(line) : "memory");
    __asm__ volatile("dmb ishst" : : : "memory");
#endif
}

int flush_cpu_cache(const struct iovec *ranges, size_t range_count, struct iovec)
{
    for (size_t i = 0; i < range_count; i++)
        flush_lines(ranges[i].iov_base, ranges[i].iov_len);
    return 0;
}
#else
int flush_cpu_cache(const struct iovec *ranges, size_t range_count, struct iovec preserved)
{
    if (range_count == 0)
        return 0;
    if (evict_by_sweep(ranges, range_count, get_total_cache_size()) < 0)
        return -1;
    load_lines(preserved);
    return 0;
}
#endif
