/* A queue of bytes. A zero-initialised buffer is empty; an empty buffer owns no memory. */
#pragma once

#include "base/util.h"

struct buffer {
    char *memory;
    size_t start, end, capacity;
};

static inline size_t buffer_size(const struct buffer *buffer)
{
    return buffer->end - buffer->start;
}

static inline char *buffer_data(const struct buffer *buffer)
{
    return buffer->memory ? buffer->memory + buffer->start : nullptr;
}

/* Makes the capacity after `end` at least `size`. */
int buffer_try_reserve(struct buffer *buffer, size_t size);
int buffer_try_append(struct buffer *buffer, const void *data, size_t size);
void buffer_append(struct buffer *buffer, const void *data, size_t size);
void buffer_consume(struct buffer *buffer, size_t size);
void buffer_clear(struct buffer *buffer);
