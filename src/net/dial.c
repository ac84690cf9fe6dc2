/* Tries a host's addresses, with staggered starts. */
#include "net/dial.h"

#include "base/error.h"
#include "net/connect.h"

#include <errno.h>
#include <netdb.h>
#include <pthread.h>

/* The delay before the next address is tried in parallel, as in RFC 8305. */
constexpr double ATTEMPT_DELAY_SECONDS = 0.25;

struct resolve_request {
    struct endpoint endpoint;
    int reply_fd;
};

/* Only getaddrinfo() supports every name service, mDNS included, and it blocks. */
static void *resolve_in_thread(void *argument)
{
    AUTO_FREE struct resolve_request *resolve_request = argument;
    struct addresses result = resolve_endpoint(&resolve_request->endpoint, false);
    send(resolve_request->reply_fd, &result, sizeof result, MSG_NOSIGNAL);
    close(resolve_request->reply_fd);
    return nullptr;
}

static void close_watcher(ev_io *watcher)
{
    if (!ev_is_active(watcher))
        return;
    ev_io_stop(event_loop, watcher);
    close(watcher->fd);
}

void dial_cancel(struct dial *dial)
{
    close_watcher(&dial->resolver);
    for (size_t i = 0; i < dial->started_count; i++)
        close_watcher(&dial->attempts[i]);
    ev_timer_stop(event_loop, &dial->attempt_timer);
    ev_timer_stop(event_loop, &dial->deadline);
}

static void finish_dial(struct dial *dial, int fd)
{
    dial_cancel(dial);
    dial->on_done(dial, fd);
}

static void on_deadline(struct ev_loop *, ev_timer *timer, int)
{
    struct dial *dial = CONTAINER_OF(timer, struct dial, deadline);
    finish_dial(dial, fail("%s", strerror(dial->error)));
}

static void handle_failed_attempt(struct dial *dial, int error)
{
    dial->error = error;
    timer_arm(++dial->failed_count < dial->address_count ? &dial->attempt_timer : &dial->deadline,
              0);
}

static void on_attempt_done(struct ev_loop *loop, ev_io *attempt, int)
{
    int error = connect_finish(attempt->fd);
    if (error) {
        close_watcher(attempt);
        handle_failed_attempt(attempt->data, error);
        return;
    }
    ev_io_stop(loop, attempt);
    finish_dial(attempt->data, attempt->fd);
}

static void start_next_attempt(struct ev_loop *loop, ev_timer *timer, int)
{
    struct dial *dial = CONTAINER_OF(timer, struct dial, attempt_timer);
    if (dial->started_count == dial->address_count)
        return;
    const union address *address = &dial->addresses[dial->started_count];
    ev_io *attempt = &dial->attempts[dial->started_count++];
    int fd = connect_begin(address);
    if (fd < 0) {
        handle_failed_attempt(dial, errno);
        return;
    }
    ev_io_init(attempt, on_attempt_done, fd, EV_WRITE);
    attempt->data = dial;
    ev_io_start(loop, attempt);
    timer_arm(timer, ATTEMPT_DELAY_SECONDS);
}

static void start_attempts(struct dial *dial, const struct addresses *result)
{
    memcpy(dial->addresses, result->items, sizeof dial->addresses);
    dial->address_count = result->count;
    timer_arm(&dial->deadline, dial->timeout);
    ev_invoke(event_loop, &dial->attempt_timer, EV_TIMER);
}

static void on_resolved(struct ev_loop *, ev_io *watcher, int)
{
    struct dial *dial = CONTAINER_OF(watcher, struct dial, resolver);
    struct addresses result = {.error = EAI_FAIL};
    recv(watcher->fd, &result, sizeof result, 0);
    close_watcher(watcher);
    if (result.error)
        finish_dial(dial, fail("%s", gai_strerror(result.error)));
    else
        start_attempts(dial, &result);
}

static int start_resolver(struct dial *dial, const struct endpoint *endpoint)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) < 0)
        return errno;
    struct resolve_request *resolve_request = NEW(struct resolve_request);
    *resolve_request = (struct resolve_request){*endpoint, pair[1]};
    ev_io_init(&dial->resolver, on_resolved, pair[0], EV_READ);
    ev_io_start(event_loop, &dial->resolver);
    pthread_t thread;
    int error = pthread_create(&thread, nullptr, resolve_in_thread, resolve_request);
    if (!error)
        return pthread_detach(thread);
    close_watcher(&dial->resolver);
    close(pair[1]);
    free(resolve_request);
    return error;
}

void dial_start(struct dial *dial, const struct endpoint *endpoint, double timeout,
                void (*on_done)(struct dial *, int fd))
{
    *dial = (struct dial){.on_done = on_done, .timeout = timeout, .error = ETIMEDOUT};
    ev_init(&dial->attempt_timer, start_next_attempt);
    ev_init(&dial->deadline, on_deadline);
    struct addresses result = resolve_endpoint(endpoint, true);
    int error = result.error ? start_resolver(dial, endpoint) : 0;
    if (!result.error)
        start_attempts(dial, &result);
    else if (error)
        handle_failed_attempt(dial, error);
}
