/* Waits for a grant, and connects to its server. */
#include "client/tracker/lease.h"

#include "base/error.h"
#include "client/session/blocking_calls.h"
#include "client/tracker/lease_queue.h"
#include "protocol/tvm/handshake.h"

#include <stdio.h>

enum { GRANT_ATTEMPT_COUNT = 3 }; /* a server may be lost between its grant and the handshake */
constexpr double POLL_INTERVAL = 0.1;
constexpr double REPORT_DELAY = 1;
constexpr double GRACE_PERIOD = 10; /* for a tracker or a server that is restarting */
constexpr double CANCEL_TIMEOUT = 0.5;

struct lease_wait {
    struct lease_queue queue;
    bool is_granted;
    struct endpoint server;
    char match_key[HANDSHAKE_KEY_MAX + 1];
};

static void store_grant(struct lease_queue *queue, const struct lease_grant *grant)
{
    struct lease_wait *wait = CONTAINER_OF(queue, struct lease_wait, queue);
    wait->is_granted = true;
    wait->server = grant->server;
    snprintf(wait->match_key, sizeof wait->match_key, "%s", grant->match_key);
}

static int advance_queue(struct lease_queue *queue, struct interrupt_check *check)
{
    struct pollfd entries[LEASE_QUEUE_POLLFD_COUNT];
    lease_queue_get_pollfds(queue, entries);
    if (poll_interruptibly(entries, COUNT(entries), get_monotonic_seconds() + POLL_INTERVAL,
                           check) < 0)
        return -1;
    lease_queue_advance(queue, entries);
    return 0;
}

static int wait_for_grant(struct lease_wait *wait, const struct lease_options *lease,
                          double deadline, struct interrupt_check *check)
{
    struct lease_queue *queue = &wait->queue;
    double start_time = get_monotonic_seconds(), device_time = start_time;
    char reported_reason[sizeof queue->wait_reason] = "";
    for (wait->is_granted = false;;) {
        lease_queue_request(queue, 1);
        if (advance_queue(queue, check) < 0)
            return -1;
        if (wait->is_granted)
            return 0;
        double time = get_monotonic_seconds();
        if (queue->wait_cause == WAIT_FOR_BUSY_DEVICES)
            device_time = time;
        if (queue->wait_cause == WAIT_FOR_TRACKER && queue->device_count < 0)
            return fail_with_code(ERROR_UNREACHABLE, "%s", queue->wait_reason);
        if (time > MIN(deadline, device_time + GRACE_PERIOD))
            return fail_with_code(ERROR_TIMEOUT, "no device after %.1f s: %s", time - start_time,
                                  queue->wait_reason);
        if (lease->report_wait && time > start_time + REPORT_DELAY &&
            !string_equal(reported_reason, queue->wait_reason))
            lease->report_wait(memcpy(reported_reason, queue->wait_reason, sizeof reported_reason));
    }
}

/* An unused grant blocks its device for seconds, so use any that is under way. Keeps the error. */
static void cancel_request(struct lease_wait *wait)
{
    char message[KIB(2)];
    snprintf(message, sizeof message, "%s", get_error_message());
    enum error_code code = get_error_code();
    double deadline = get_monotonic_seconds() + CANCEL_TIMEOUT;
    lease_queue_cancel(&wait->queue);
    while (wait->queue.request_count > 0 && get_monotonic_seconds() < deadline)
        advance_queue(&wait->queue, &(struct interrupt_check){});
    if (wait->is_granted) {
        struct session_client client;
        session_client_connect(&client, &wait->server,
                               &(struct session_options){wait->match_key, CANCEL_TIMEOUT});
        session_client_close(&client);
    }
    set_error_with_code(code, "%s", message);
}

int open_leased_session(struct session_client *client, const struct lease_options *lease,
                        struct session_options options)
{
    struct lease_wait wait = {{lease->tracker, lease->key, lease->priority, store_grant}};
    double deadline = get_monotonic_seconds() + lease->timeout;
    *client = (struct session_client){.transport.fd = -1};
    options.key = wait.match_key;
    lease_queue_open(&wait.queue);
    int status = -1;
    for (int attempt = 0; attempt < GRANT_ATTEMPT_COUNT; attempt++) {
        session_client_close(client);
        if (wait_for_grant(&wait, lease, deadline, &options.interrupt_check) < 0) {
            cancel_request(&wait);
            break;
        }
        status = session_client_connect(client, &wait.server, &options);
        if (status == 0 || get_error_code() == ERROR_INTERRUPTED)
            break;
    }
    lease_queue_close(&wait.queue);
    return status;
}
