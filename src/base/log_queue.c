/* Flushes buffered output whenever the log is writable. */
#include "base/log_queue.h"

#include "base/log.h"

constexpr size_t PENDING_MAX = MIB(8);

bool log_queue_is_blocked(const struct log_queue *queue)
{
    return ev_is_active(&queue->log_writable);
}

static void flush_queue(struct log_queue *queue)
{
    struct buffer *pending = &queue->pending;
    size_t initial_size = buffer_size(pending);
    ssize_t written = 0;
    while (buffer_size(pending) > 0 &&
           (written = log_write_output(buffer_data(pending), buffer_size(pending))) > 0)
        buffer_consume(pending, (size_t)written);
    io_watch(&queue->log_writable, written < 0 ? EV_WRITE : 0);
    if (queue->on_written)
        queue->on_written(queue, initial_size - buffer_size(pending));
}

static void on_log_writable(struct ev_loop *, ev_io *watcher, int)
{
    flush_queue(CONTAINER_OF(watcher, struct log_queue, log_writable));
}

void log_queue_append(struct log_queue *queue, const char *data, size_t size)
{
    if (buffer_size(&queue->pending) + size > PENDING_MAX) {
        log_drop_output(data, size);
        if (queue->on_written)
            queue->on_written(queue, size);
        return;
    }
    buffer_append(&queue->pending, data, size);
    if (log_queue_is_blocked(queue))
        return;
    ev_io_init(&queue->log_writable, on_log_writable, STDERR_FILENO, EV_WRITE);
    flush_queue(queue);
}
