/* Reads a pipe as fast as the log takes it, so that a stalled log blocks only the writer. */
#include "base/output_capture.h"

#include "base/error.h"

#include <fcntl.h>
#include <limits.h>

enum { LINES_KEPT = 10, PIPE_BLOCKS_MAX = 256 };

static void append_to_tail(struct output_capture *capture, const char *data, size_t size)
{
    size_t fresh = MIN(size, sizeof capture->tail),
           kept = MIN(capture->tail_size, sizeof capture->tail - fresh);
    memmove(capture->tail, capture->tail + capture->tail_size - kept, kept);
    memcpy(capture->tail + kept, data + size - fresh, fresh);
    capture->tail_size = kept + fresh;
}

static void forward_output(struct output_capture *capture, const char *data, size_t size)
{
    if (!capture->forward)
        log_queue_append(&capture->log, data, size);
    if (capture->forward ? !capture->forward(data, size) : log_queue_is_blocked(&capture->log))
        ev_io_stop(event_loop, &capture->source);
}

/* Returns whether the pipe held any data. */
static bool forward_block(struct output_capture *capture)
{
    char block[PIPE_BUF];
    ssize_t got = read(capture->source.fd, block, sizeof block);
    if (got == 0)
        ev_io_stop(event_loop, &capture->source);
    if (got <= 0)
        return false;
    append_to_tail(capture, block, (size_t)got);
    forward_output(capture, block, (size_t)got);
    return true;
}

static void on_output(struct ev_loop *, ev_io *watcher, int)
{
    forward_block(CONTAINER_OF(watcher, struct output_capture, source));
}

void output_capture_resume(struct output_capture *capture)
{
    if (capture->is_open)
        ev_io_start(event_loop, &capture->source);
}

static void on_written(struct log_queue *log, size_t)
{
    if (!log_queue_is_blocked(log))
        output_capture_resume(CONTAINER_OF(log, struct output_capture, log));
}

int output_capture_open(struct output_capture *capture)
{
    int ends[2];
    output_capture_close(capture);
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail("cannot make a pipe: %m");
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    capture->is_open = true;
    capture->tail_size = 0;
    capture->log.on_written = on_written;
    ev_io_init(&capture->source, on_output, ends[0], EV_READ);
    ev_io_start(event_loop, &capture->source);
    return ends[1];
}

/* Bounded, since an orphaned process may write indefinitely. */
static void drain_pipe(struct output_capture *capture)
{
    for (int i = 0; capture->is_open && i < PIPE_BLOCKS_MAX && forward_block(capture); i++)
        continue;
}

char *output_capture_get_last_lines(struct output_capture *capture)
{
    drain_pipe(capture);
    size_t start = capture->tail_size;
    for (int lines = 0; start > 0; start--)
        if (capture->tail[start - 1] == '\n' && start < capture->tail_size && ++lines == LINES_KEPT)
            break;
    char *text = check_allocation(calloc(1, capture->tail_size - start + 1));
    for (size_t from = start, to = 0; from < capture->tail_size; from++)
        if (capture->tail[from])
            text[to++] = capture->tail[from];
    return text;
}

void output_capture_close(struct output_capture *capture)
{
    if (!capture->is_open)
        return;
    drain_pipe(capture);
    if (capture->tail_size > 0 && capture->tail[capture->tail_size - 1] != '\n')
        forward_output(capture, "\n", 1);
    ev_io_stop(event_loop, &capture->source);
    close(capture->source.fd);
    capture->is_open = false;
}
