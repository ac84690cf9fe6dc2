/* One tracker connection carries all lease requests, and another the status queries. */
#include "client/tracker/lease_queue.h"

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

enum { REQUESTS_MAX = 1000 }; /* the tracker allows 1,024 on a connection */
constexpr double TRACKER_TIMEOUT = 5;
constexpr double RECONNECT_INTERVAL = 0.2;
constexpr double STATUS_INTERVAL = 1;
constexpr double SUMMARY_INTERVAL = 3; /* a summary lists every key, so it costs more */

static bool is_open(const struct tracker_client *client)
{
    return client->transport.fd >= 0;
}

PRINTF(3)
static void set_wait_reason(struct lease_queue *queue, enum lease_wait_cause cause,
                            const char *pattern, ...)
{
    queue->wait_cause = cause;
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(queue->wait_reason, sizeof queue->wait_reason, pattern, arguments);
    va_end(arguments);
}

static void send_status_query(struct lease_queue *queue);

void lease_queue_open(struct lease_queue *queue)
{
    queue->requests.transport.fd = queue->status.transport.fd = -1;
    queue->device_count = -1;
    set_wait_reason(queue, WAIT_FOR_STATUS, "the tracker at %s does not answer",
                    endpoint_format(queue->tracker.host, queue->tracker.port).text);
    send_status_query(queue);
}

static void close_requests(struct lease_queue *queue)
{
    tracker_client_close(&queue->requests);
    queue->reconnect_time = queue->is_cancelling ? 0 : get_monotonic_seconds() + RECONNECT_INTERVAL;
    queue->request_count = 0;
    queue->is_cancelling = false;
}

void lease_queue_close(struct lease_queue *queue)
{
    close_requests(queue);
    tracker_client_close(&queue->status);
}

void lease_queue_request(struct lease_queue *queue, int count)
{
    count = MIN(count, REQUESTS_MAX);
    if (queue->request_count >= count || queue->is_cancelling ||
        get_monotonic_seconds() < queue->reconnect_time)
        return;
    int status = is_open(&queue->requests)
                     ? 0
                     : tracker_client_open(&queue->requests, &queue->tracker, TRACKER_TIMEOUT);
    for (; status == 0 && queue->request_count < count; queue->request_count++)
        status = tracker_client_send(&queue->requests,
                                     encode_lease_request(queue->key, queue->priority));
    if (status < 0)
        close_requests(queue); /* the status query fails too, and reports the cause */
    else
        transport_flush(&queue->requests.transport);
}

/* A device whose grant is never used is lost to all clients for seconds, so only half close. */
void lease_queue_cancel(struct lease_queue *queue)
{
    if (queue->request_count == 0 || queue->is_cancelling)
        return;
    queue->is_cancelling = true;
    queue->cancel_time = get_monotonic_seconds();
    if (queue->requests.has_handshake)
        shutdown(queue->requests.transport.fd, SHUT_WR);
    else
        close_requests(queue);
}

static int receive_grants(struct lease_queue *queue)
{
    if (transport_advance(&queue->requests.transport) < 0)
        return -1;
    for (;;) {
        json_auto_t *reply = nullptr;
        struct lease_grant grant;
        int status = tracker_client_receive(&queue->requests, &reply);
        if (status <= 0)
            return status;
        if (queue->request_count == 0 || decode_lease_grant(reply, &grant) < 0)
            return -1;
        queue->request_count--;
        queue->on_grant(queue, &grant);
    }
}

static void fail_status_query(struct lease_queue *queue)
{
    set_wait_reason(queue, WAIT_FOR_TRACKER, "cannot query the tracker: %s", get_error_message());
    tracker_client_close(&queue->status);
    queue->is_status_pending = false;
    queue->status_time = get_monotonic_seconds() + RECONNECT_INTERVAL;
}

static void send_status_query(struct lease_queue *queue)
{
    queue->is_status_pending = true;
    queue->status_time = get_monotonic_seconds();
    if ((!is_open(&queue->status) &&
         tracker_client_open(&queue->status, &queue->tracker, TRACKER_TIMEOUT) < 0) ||
        tracker_client_send(&queue->status, queue->uses_summary
                                                ? encode_summary_request()
                                                : encode_key_status_request(queue->key)) < 0)
        fail_status_query(queue);
}

static void apply_key_status(struct lease_queue *queue, const struct key_status *status)
{
    const char *tracker = queue->status.transport.peer.text;
    const char *separator = status->wait_reason ? ": " : "";
    const char *reason = status->wait_reason ? status->wait_reason : "";
    queue->device_count = status->device_count;
    if (status->device_count + status->unavailable_count == 0)
        set_wait_reason(queue, WAIT_FOR_UNKNOWN_KEY,
                        "the tracker at %s has no device with the key %s%s%s", tracker, queue->key,
                        separator, reason);
    else
        set_wait_reason(queue, WAIT_FOR_BUSY_DEVICES,
                        "the tracker at %s has granted no device with the key %s (%d in service, "
                        "%d free, %d out of service, %d pending requests)%s%s",
                        tracker, queue->key, status->device_count, status->free_count,
                        status->unavailable_count, status->pending_count, separator, reason);
    queue->is_status_pending = false;
    queue->status_time =
        get_monotonic_seconds() + (queue->uses_summary ? SUMMARY_INTERVAL : STATUS_INTERVAL);
}

static int apply_summary(struct lease_queue *queue, json_t *reply)
{
    AUTO_FREE struct key_status *keys = nullptr;
    size_t key_count;
    if (decode_summary(reply, &keys, &key_count) < 0)
        return -1;
    struct key_status status = {};
    char names[512] = "the keys that exist are:";
    for (size_t i = 0; i < key_count; i++) {
        size_t length = strlen(names);
        if (keys[i].device_count > 0)
            snprintf(names + length, sizeof names - length, " %s", keys[i].key);
        if (string_equal(keys[i].key, queue->key))
            status = keys[i];
    }
    if (status.device_count == 0 && !ends_with(names, "are:"))
        status.wait_reason = names;
    apply_key_status(queue, &status);
    return 0;
}

static int receive_status(struct lease_queue *queue)
{
    json_auto_t *reply = nullptr;
    if (transport_advance(&queue->status.transport) < 0 ||
        tracker_client_receive(&queue->status, &reply) < 0)
        return -1;
    if (!reply)
        return 0;
    if (queue->uses_summary)
        return apply_summary(queue, reply);
    struct key_status status;
    queue->uses_summary = !decode_key_status(reply, &status);
    if (queue->uses_summary)
        send_status_query(queue);
    else
        apply_key_status(queue, &status);
    return 0;
}

void lease_queue_get_pollfds(const struct lease_queue *queue, struct pollfd *entries)
{
    entries[0] = transport_get_pollfd(&queue->requests.transport);
    entries[1] = transport_get_pollfd(&queue->status.transport);
}

static bool is_ready(const struct tracker_client *client, const struct pollfd *entry)
{
    return is_open(client) && transport_is_ready(&client->transport, entry);
}

void lease_queue_advance(struct lease_queue *queue, const struct pollfd *entries)
{
    if ((is_ready(&queue->requests, &entries[0]) && receive_grants(queue) < 0) ||
        (queue->is_cancelling && get_monotonic_seconds() > queue->cancel_time + TRACKER_TIMEOUT))
        close_requests(queue);
    if (is_ready(&queue->status, &entries[1])) {
        if (receive_status(queue) < 0)
            fail_status_query(queue);
    } else if (queue->is_status_pending &&
               get_monotonic_seconds() > queue->status_time + TRACKER_TIMEOUT) {
        set_error("%s did not answer within %g s", queue->status.transport.peer.text,
                  TRACKER_TIMEOUT);
        fail_status_query(queue);
    } else if (!queue->is_status_pending && get_monotonic_seconds() >= queue->status_time) {
        send_status_query(queue);
    }
}
