/* Performs one blocking operation at a time. */
#include "cli/exec/stream_thread.h"

#include "base/error.h"
#include "os/peek.h"
#include "os/thread.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>

enum { BACKGROUND_POLL_MICROSECONDS = 100000 };

/* Returns whether to retry after an error. Another process may have made the stream non-blocking.
 */
static bool wait_for_stream(int fd, short events)
{
    if (errno == EAGAIN)
        poll(&(struct pollfd){fd, events}, 1, -1);
    else if (errno != EINTR)
        return false;
    return true;
}

/* With SIGTTIN blocked, a background job that reads its terminal gets EIO, and is not stopped. */
static bool wait_for_foreground(int fd)
{
    bool is_in_background = errno == EIO && tcgetpgrp(fd) > 0;
    if (is_in_background)
        usleep(BACKGROUND_POLL_MICROSECONDS);
    return is_in_background;
}

static int read_stream(struct stream_thread *stream)
{
    ssize_t size;
    while ((size = (stream->peeks ? peek_input : read)(stream->fd, stream->data, stream->size)) <
               0 &&
           (wait_for_stream(stream->fd, POLLIN) || wait_for_foreground(stream->fd)))
        continue;
    stream->size = (size_t)MAX(size, 0);
    return size < 0 ? errno : 0;
}

static int write_stream(const struct stream_thread *stream)
{
    for (size_t offset = 0; offset < stream->size;) {
        ssize_t size = write(stream->fd, stream->data + offset, stream->size - offset);
        if (size < 0 && !wait_for_stream(stream->fd, POLLOUT))
            return errno;
        offset += (size_t)MAX(size, 0);
    }
    return 0;
}

static void *run_thread(void *argument)
{
    struct stream_thread *stream = argument;
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    while (sem_wait(&stream->has_request) == 0) {
        stream->error = stream->fd == STDIN_FILENO ? read_stream(stream) : write_stream(stream);
        stream->is_busy = false;
        wakeup_fd_signal(stream->wakeup_fd);
    }
    return nullptr;
}

int stream_thread_submit(struct stream_thread *stream, char *data, size_t size)
{
    if (!stream->is_started) {
        pthread_t thread;
        sem_init(&stream->has_request, false, 0);
        if ((errno = pthread_create(&thread, nullptr, run_thread, stream)))
            return fail("cannot start a thread: %m");
        pthread_detach(thread);
        stream->is_started = true;
    }
    stream->data = data;
    stream->size = size;
    stream->is_busy = true;
    return sem_post(&stream->has_request);
}
