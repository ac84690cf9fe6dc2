/* memfd, mmap() and madvise(). */
#include "os/memory.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { POPULATE_WRITE = 23 }; /* older C libraries lack the name, and older kernels ignore it */

static int create_memfd(const char *name, size_t size, unsigned flags)
{
    AUTO_CLOSE int file = memfd_create(name, MFD_CLOEXEC | flags);
    return file < 0 || ftruncate(file, (off_t)size) < 0 ? -1 : take_fd(&file);
}

int create_memory_file(const char *name, size_t size)
{
    return create_memfd(name, size, 0);
}

int create_sealed_file(const char *name, size_t size)
{
    AUTO_CLOSE int file = create_memfd(name, size, MFD_ALLOW_SEALING);
    return file < 0 || fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) < 0 ? -1 : take_fd(&file);
}

int open_sealed_file(pid_t pid, int fd, const char *name, size_t size)
{
    AUTO_FREE char *peer_path = format_string("/proc/%d/fd/%d", pid, fd);
    AUTO_CLOSE int handle = open(peer_path, O_PATH | O_CLOEXEC); /* which opens no device */
    AUTO_FREE char *handle_path = format_string("/proc/self/fd/%d", handle);
    AUTO_FREE char *expected = format_string("/memfd:%s (deleted)", name);
    char link_target[128] = "";
    if (readlink(handle_path, link_target, sizeof link_target - 1) < 0 ||
        !string_equal(link_target, expected))
        return -1;
    AUTO_CLOSE int file = open(handle_path, O_RDWR | O_CLOEXEC);
    int seals = fcntl(file, F_GET_SEALS);
    struct stat status;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(file, &status) < 0 ||
        status.st_size < (off_t)size)
        return -1;
    return take_fd(&file);
}

void *map_shared(int file, size_t size)
{
    void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return memory == MAP_FAILED ? nullptr : memory;
}

void *grow_pages(void *pages, size_t old_size, size_t size)
{
    void *moved = pages ? mremap(pages, old_size, size, MREMAP_MAYMOVE)
                        : mmap(nullptr, size, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return moved == MAP_FAILED ? nullptr : moved;
}

void prefer_huge_pages(void *start, size_t size)
{
    madvise(start, size, MADV_HUGEPAGE);
}

void populate_pages(void *start, size_t size)
{
    size_t misalignment = (uintptr_t)start % (size_t)getpagesize();
    madvise((char *)start - misalignment, size + misalignment, POPULATE_WRITE);
}

void discard_pages(void *start, size_t size)
{
    size_t page = (size_t)getpagesize(), misalignment = -(uintptr_t)start % page;
    if (size > misalignment)
        madvise((char *)start + misalignment, (size - misalignment) / page * page, MADV_DONTNEED);
}

int make_executable(char *start, size_t size)
{
#if defined(__arm__)
    syscall(__ARM_NR_cacheflush, start, start + size, 0);
#elif defined(__riscv)
    syscall(SYS_riscv_flush_icache, start, start + size, 0);
#elif defined(__aarch64__) /* Zig's helper for this links a memcpy() that overrides glibc's */
    uint64_t cache_type;
    __asm__ volatile("mrs %0, ctr_el0" : "=r"(cache_type));
    for (size_t offset = 0; offset < size; offset += (size_t)4 << (cache_type >> 16 & 15))
        __asm__ volatile("dc civac, %0" : : "r"(start + offset) : "memory");
    __asm__ volatile("dsb ish" : : : "memory");
    for (size_t offset = 0; offset < size; offset += (size_t)4 << (cache_type & 15))
        __asm__ volatile("ic ivau, %0" : : "r"(start + offset) : "memory");
    __asm__ volatile("dsb ish; isb" : : : "memory");
#else
    __builtin___clear_cache(start, start + size);
#endif
    return mprotect(start, size, PROT_READ | PROT_EXEC);
}
