/* Checks a frame's size. It is apart from streams, since librpcstack does not link libev. */
#include "net/frame.h"

#include "base/error.h"

ssize_t get_frame_size(const char *data, size_t size, size_t body_size_max)
{
    int32_t body;
    if (size < FRAME_HEADER_SIZE)
        return 0;
    memcpy(&body, data, FRAME_HEADER_SIZE);
    if (body <= 0 || (size_t)body > body_size_max)
        return fail("a message of %d bytes is outside the limits of 1 to %zu", body, body_size_max);
    return size - FRAME_HEADER_SIZE < (size_t)body ? 0 : FRAME_HEADER_SIZE + (ssize_t)body;
}
