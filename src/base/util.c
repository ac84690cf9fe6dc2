/* The few small helpers that are not inline. */
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sysexits.h>
#include <time.h>

void free_variable(void *pointer_variable)
{
    free(*(void **)pointer_variable);
}

void close_fd(int *fd)
{
    int saved_errno = errno;
    if (*fd >= 0)
        close(take_fd(fd));
    errno = saved_errno;
}

const char *skip_prefix(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);
    return strncmp(text, prefix, length) == 0 ? text + length : nullptr;
}

bool ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && string_equal(text + length - suffix_length, suffix);
}

const char *get_basename(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *get_dirname(const char *path)
{
    AUTO_FREE char *copy = copy_string(path);
    return copy_string(dirname(copy));
}

void exit_out_of_memory()
{
    fputs("rpcstack: out of memory\n", stderr);
    _exit(EX_OSERR);
}

void *check_allocation(void *allocated)
{
    if (!allocated)
        exit_out_of_memory();
    return allocated;
}

char *copy_string(const char *text)
{
    return check_allocation(strdup(text));
}

char *format_string(const char *pattern, ...)
{
    char *text;
    va_list args;
    va_start(args, pattern);
    int length = vasprintf(&text, pattern, args);
    va_end(args);
    return check_allocation(length < 0 ? nullptr : text);
}

double get_monotonic_seconds()
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int try_generate_random_hex(char *text, size_t size)
{
    if (getentropy(text, size) < 0)
        return -1;
    for (size_t i = 0; i < size; i++)
        text[i] = "0123456789abcdef"[text[i] & 15];
    text[size - 1] = '\0';
    return 0;
}

void generate_random_hex(char *text, size_t size)
{
    if (try_generate_random_hex(text, size) < 0)
        abort();
}

char *read_file(const char *path, size_t *size)
{
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    if (file < 0 || fstat(file, &status) < 0)
        return nullptr;
    size_t file_size = (size_t)MIN((uintmax_t)status.st_size, SIZE_MAX / 2);
    char *bytes = malloc(file_size + 1);
    ssize_t bytes_read = 1;
    for (*size = 0; bytes && *size < file_size && bytes_read > 0;
         *size += (size_t)MAX(bytes_read, 0))
        bytes_read = read(file, bytes + *size, file_size - *size);
    if (!bytes || bytes_read < 0) {
        free(bytes);
        return nullptr;
    }
    bytes[*size] = '\0';
    return bytes;
}

int write_all(int fd, const void *data, size_t size)
{
    for (size_t offset = 0; offset < size;) {
        ssize_t written = write(fd, (const char *)data + offset, size - offset);
        if (written < 0 && errno != EINTR)
            return -1;
        offset += (size_t)MAX(written, 0);
    }
    return 0;
}
