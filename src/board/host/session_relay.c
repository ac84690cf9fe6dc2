/* Forwards requests and replies, sends local replies, and enforces the idle timeout. */
#include "board/host/session_relay.h"

#include "board/host/packet_tracker.h"
#include "board/link/link.h"
#include "board/link/tunnel.h"
#include "slot/abort_notice.h"

/* Requests that already have a local reply wait this long, to share a write with the next ones. */
constexpr double BATCH_SECONDS = 0.002;
constexpr size_t BATCH_SIZE_MAX = KIB(4);
/* After an abort, the client is released at this time even if the board has not answered. */
constexpr double RELEASE_TIMEOUT_SECONDS = 0.75;

static struct session_relay {
    bool is_active, is_aborted;
    bool has_discarded_requests;
    struct session_params params;
    const struct settings *settings;
    double start_time;
    struct packet_tracker packets;
    struct buffer batch;
    char *abort_text;
    ev_timer batch_timer, idle_timer, release_timer;
} relay;

bool session_relay_is_active()
{
    return relay.is_active;
}

static void send_batch()
{
    ev_timer_stop(event_loop, &relay.batch_timer);
    if (buffer_size(&relay.batch) > 0)
        link_queue_data(LINK_DATA, buffer_data(&relay.batch), buffer_size(&relay.batch));
    buffer_clear(&relay.batch);
}

static void on_batch_timer(struct ev_loop *, ev_timer *, int)
{
    send_batch();
}

static bool on_request_data(const char *data, size_t size)
{
    struct buffer reply = {};
    enum reply_mode mode = packet_tracker_reply_locally(&relay.packets, data, size, &reply);
    if (mode != REPLY_FROM_BOARD && !tunnel_inject(buffer_data(&reply), buffer_size(&reply)))
        mode = REPLY_FROM_BOARD;
    buffer_clear(&reply);
    if (mode != REPLY_LOCAL_ONLY)
        packet_tracker_record_request(&relay.packets, data, size, mode == REPLY_LOCAL_AND_FORWARD);
    if (mode == REPLY_LOCAL_AND_FORWARD)
        buffer_append(&relay.batch, data, size);
    if (mode == REPLY_FROM_BOARD || buffer_size(&relay.batch) > BATCH_SIZE_MAX)
        send_batch();
    else if (mode == REPLY_LOCAL_AND_FORWARD && !ev_is_active(&relay.batch_timer))
        timer_arm(&relay.batch_timer, BATCH_SECONDS);
    return mode == REPLY_FROM_BOARD;
}

static void on_client_close(bool is_truncated)
{
    send_batch();
    if (is_truncated)
        session_relay_abort(OUTCOME_DISCONNECTED, nullptr);
    else
        link_send_message(&(struct link_message){LINK_END_OF_DATA});
}

/* The agent cannot measure this: it sees neither local replies nor a slow link's queues. */
static double get_idle_seconds()
{
    struct tunnel_status status = tunnel_get_status();
    bool waits_for_board = status.has_buffered_input || packet_tracker_awaits_reply(&relay.packets);
    return !tunnel_is_open() || (waits_for_board && !status.has_unsent_output)
               ? 0
               : get_monotonic_seconds() - status.last_transfer_time;
}

static void on_idle_timer(struct ev_loop *, ev_timer *timer, int)
{
    double remaining = session_get_idle_timeout(&relay.params, relay.settings) - get_idle_seconds();
    AUTO_FREE char *text = session_format_idle_error(&relay.params, relay.settings);
    if (remaining > 0)
        timer_arm(timer, remaining);
    else
        session_relay_abort(OUTCOME_IDLE, text);
}

static void on_release_timer(struct ev_loop *, ev_timer *, int)
{
    session_relay_release_client(relay.abort_text);
}

void session_relay_begin(int client_fd, const struct session_params *params,
                         const struct settings *settings)
{
    static const struct tunnel_options options = {on_request_data, on_client_close,
                                                  .reads_ahead = true};
    relay = (struct session_relay){.is_active = true,
                                   .params = *params,
                                   .settings = settings,
                                   .start_time = get_monotonic_seconds()};
    ev_init(&relay.batch_timer, on_batch_timer);
    ev_init(&relay.idle_timer, on_idle_timer);
    ev_init(&relay.release_timer, on_release_timer);
    link_send_message(&(struct link_message){LINK_BEGIN_SESSION, .params = *params});
    tunnel_open(client_fd, &options);
    double idle_timeout = session_get_idle_timeout(params, settings);
    if (idle_timeout > 0)
        timer_arm(&relay.idle_timer, idle_timeout);
}

void session_relay_receive(const char *data, size_t size)
{
    size_t skipped_size = relay.is_active && tunnel_is_open()
                              ? packet_tracker_record_reply(&relay.packets, data, size)
                              : size;
    link_acknowledge(LINK_DATA, skipped_size);
    if (skipped_size < size)
        tunnel_write(data + skipped_size, size - skipped_size);
}

static void stop_forwarding_requests()
{
    relay.has_discarded_requests |= tunnel_get_status().has_buffered_input;
    tunnel_stop_input();
    ev_timer_stop(event_loop, &relay.idle_timer);
}

void session_relay_abort(enum session_outcome outcome, const char *text)
{
    if (!relay.is_active || relay.is_aborted)
        return;
    relay.is_aborted = true;
    relay.abort_text = text ? copy_string(text) : nullptr;
    stop_forwarding_requests();
    link_send_message(&(struct link_message){LINK_ABORT_SESSION, .abort = {outcome, text}});
    timer_arm(&relay.release_timer, RELEASE_TIMEOUT_SECONDS);
}

void session_relay_release_client(const char *text)
{
    struct buffer unsent = {};
    stop_forwarding_requests();
    AUTO_CLOSE int client_fd = tunnel_close(&unsent);
    if (!packet_tracker_can_send_error(&relay.packets, relay.has_discarded_requests))
        text = nullptr;
    if (client_fd >= 0 && relay.is_active && (text || buffer_size(&unsent) > 0))
        abort_notice_send(take_fd(&client_fd), &unsent, relay.packets.dialect, text,
                          relay.params.id);
    buffer_clear(&unsent);
    buffer_clear(&relay.batch);
    ev_timer_stop(event_loop, &relay.batch_timer);
    ev_timer_stop(event_loop, &relay.release_timer);
}

bool session_relay_end(struct session_record *record)
{
    session_relay_release_client(record->text);
    if (!relay.is_active)
        return false;
    record->params = relay.params;
    record->seconds = get_monotonic_seconds() - relay.start_time;
    free(relay.abort_text);
    relay = (struct session_relay){};
    return true;
}

void session_relay_describe(json_t *report)
{
    if (relay.is_active)
        session_describe(report, &relay.params, get_monotonic_seconds() - relay.start_time,
                         get_idle_seconds());
}
