/* Small helpers that every file may use. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define KIB(n) ((size_t)(n) << 10)
#define MIB(n) ((size_t)(n) << 20)

/* Variables declared with these are released when they leave scope. */
#define AUTO_FREE __attribute__((cleanup(free_variable)))
#define AUTO_CLOSE __attribute__((cleanup(close_fd)))

void free_variable(void *pointer_variable);
/* Closes *fd unless it is -1, and leaves it -1. Preserves errno. */
void close_fd(int *fd);

/* Moves a descriptor out of a variable. */
static inline int take_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

/* For addresses that were computed as numbers. */
static inline void *address_to_pointer(uintptr_t address)
{
    return (void *)address; // NOLINT(performance-no-int-to-ptr)
}

static inline bool string_equal(const char *a, const char *b)
{
    return strcmp(a, b) == 0;
}

/* The rest of text after prefix, or nullptr if it has no such prefix. */
const char *skip_prefix(const char *text, const char *prefix);
bool ends_with(const char *text, const char *suffix);
/* What follows the last '/'. */
const char *get_basename(const char *path);
/* A copy of what precedes the last '/', or of ".". */
char *get_dirname(const char *path);

/*
 * For small, bounded allocations. On failure they exit, and the supervisor restarts the process.
 * librpcstack must not use them, since it runs in the user's process.
 */
[[noreturn]] void exit_out_of_memory();
__attribute__((returns_nonnull)) void *check_allocation(void *allocated);
__attribute__((returns_nonnull)) char *copy_string(const char *text);
#define NEW(type) ((type *)check_allocation(calloc(1, sizeof(type))))
__attribute__((returns_nonnull)) PRINTF(1) char *format_string(const char *pattern, ...);

/* Seconds on the monotonic clock. */
double get_monotonic_seconds();

/* Fills text with size - 1 unpredictable hexadecimal digits and a NUL. */
int try_generate_random_hex(char *text, size_t size);
void generate_random_hex(char *text, size_t size);

/* Returns the file's NUL-terminated contents, from malloc(). Sets errno on failure. */
char *read_file(const char *path, size_t *size);
int write_all(int fd, const void *data, size_t size);
