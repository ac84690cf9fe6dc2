/* Growing, consuming and releasing a queue of bytes. */
#include "base/buffer.h"

int buffer_try_reserve(struct buffer *buffer, size_t size)
{
    if (buffer->memory && buffer->end + size <= buffer->capacity)
        return 0;
    size_t used_size = buffer_size(buffer), capacity = MAX(2 * used_size + size, 256);
    char *memory = malloc(capacity);
    if (!memory)
        return -1;
    if (buffer->memory)
        memcpy(memory, buffer_data(buffer), used_size);
    free(buffer->memory);
    *buffer = (struct buffer){.memory = memory, .end = used_size, .capacity = capacity};
    return 0;
}

int buffer_try_append(struct buffer *buffer, const void *data, size_t size)
{
    if (size == 0)
        return 0;
    if (buffer_try_reserve(buffer, size) < 0)
        return -1;
    memcpy(buffer->memory + buffer->end, data, size);
    buffer->end += size;
    return 0;
}

void buffer_append(struct buffer *buffer, const void *data, size_t size)
{
    if (buffer_try_append(buffer, data, size) < 0)
        exit_out_of_memory();
}

void buffer_consume(struct buffer *buffer, size_t size)
{
    buffer->start += size;
    if (buffer->start == buffer->end)
        buffer_clear(buffer);
}

void buffer_clear(struct buffer *buffer)
{
    free(buffer->memory);
    *buffer = (struct buffer){};
}
