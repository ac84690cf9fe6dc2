/* Memory files and page-level allocation. Functions that can fail set errno. */
#pragma once

#include "base/util.h"

constexpr size_t HUGE_PAGE_SIZE = MIB(2);

/* An anonymous file in memory. */
int create_memory_file(const char *name, size_t size);
/* Such a file that can never shrink, so that another process can safely map it. */
int create_sealed_file(const char *name, size_t size);
/* Opens another process's sealed file. Fails unless it has `name` and at least `size` bytes. */
int open_sealed_file(pid_t pid, int fd, const char *name, size_t size);
/* Maps a file for reading and writing, or returns nullptr. */
void *map_shared(int file, size_t size);

/* Resizes a mapping of lazily zeroed pages without copying. `pages` of nullptr creates one. */
void *grow_pages(void *pages, size_t old_size, size_t size);
void prefer_huge_pages(void *start, size_t size);
/* One call maps pages faster than a fault for each would. */
void populate_pages(void *start, size_t size);
/* Releases the pages that lie entirely within the range. They then read as zeros. */
void discard_pages(void *start, size_t size);

/* Flushes the instruction cache, and makes the range executable and read-only. */
int make_executable(char *start, size_t size);
