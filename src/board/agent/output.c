/* Buffers output until the link's output channel has capacity. */
#include "board/agent/output.h"

#include "base/log.h"
#include "board/link/link.h"

/* Each worker that ends while the channel is blocked adds the contents of its pipe. */
constexpr size_t PENDING_MAX = MIB(2);

static struct buffer pending;
static size_t dropped_size;

void output_send_log_line(int priority, const char *text)
{
    link_send_message(&(struct link_message){LINK_LOG, .log = {priority, text}});
}

bool output_flush()
{
    for (size_t size; (size = MIN(buffer_size(&pending), link_get_capacity(LINK_OUTPUT))) > 0;) {
        size = MIN(size, LINK_BLOCK_MAX);
        link_queue_data(LINK_OUTPUT, buffer_data(&pending), size);
        buffer_consume(&pending, size);
    }
    if (buffer_size(&pending) > 0)
        return false;
    if (dropped_size > 0)
        log_warning("%zu bytes of output were dropped, because the link or the log was too slow",
                    dropped_size);
    dropped_size = 0;
    return true;
}

bool output_send(const char *data, size_t size)
{
    if (buffer_size(&pending) + size > PENDING_MAX)
        dropped_size += size;
    else
        buffer_append(&pending, data, size);
    return output_flush();
}
