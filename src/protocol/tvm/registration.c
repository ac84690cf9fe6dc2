/* Registers a server with a tracker, and again after each lost connection. */
#include "protocol/tvm/registration.h"

#include "base/error.h"
#include "base/log.h"

constexpr double POLL_SECONDS = 1;
constexpr double RETRY_SECONDS = 0.25;
constexpr double REPLY_TIMEOUT_SECONDS = 5;
/* How long a client has to connect, from the poll that shows that the match key was granted. */
constexpr double UNUSED_TIMEOUT_SECONDS = 3;

static void clear_match_key(struct registration *registration)
{
    ev_timer_stop(event_loop, &registration->unused_timer);
    free(registration->match_key);
    registration->match_key = nullptr;
}

static const char *get_advertised_host(const struct registration *registration)
{
    return *registration->advertised.host ? registration->advertised.host : nullptr;
}

static void queue_report(struct registration *registration)
{
    json_t *report = registration->handlers->create_report(registration);
    json_object_set_new(report, "id", json_string(registration->id));
    json_object_set_new(report, "supervisor", json_integer(getppid()));
    tracker_link_queue_request(&registration->link,
                               json_pack("[i {ss+ s[s?i] so}]", TRACKER_UPDATE_INFO, "key",
                                         "server:", registration->key, "addr",
                                         get_advertised_host(registration),
                                         registration->advertised.port, DEVICE_REPORT, report));
}

static void publish_state(struct registration *registration)
{
    if (!registration->link.is_open)
        return;
    clear_match_key(registration);
    queue_report(registration);
    if (registration->is_offered) {
        char secret[128 / 4 + 1];
        generate_random_hex(secret, sizeof secret);
        registration->match_key = format_string("%s:%s", registration->key, secret);
        tracker_link_queue_request(&registration->link,
                                   json_pack("[i s [is] s?]", TRACKER_PUT, registration->key,
                                             registration->advertised.port, registration->match_key,
                                             get_advertised_host(registration)));
    }
    tracker_link_flush(&registration->link);
}

static void on_lost(struct tracker_link *link)
{
    struct registration *registration = CONTAINER_OF(link, struct registration, link);
    if (is_new_error(&registration->last_error)) {
        log_warning("tracker %s; retrying until it replies", get_error_message());
        if (registration->handlers->on_tracker_unavailable)
            registration->handlers->on_tracker_unavailable();
    }
    ev_timer_stop(event_loop, &registration->unused_timer);
    timer_arm(&registration->poll_timer, RETRY_SECONDS);
}

static void on_poll_timer(struct ev_loop *, ev_timer *timer, int)
{
    struct registration *registration = CONTAINER_OF(timer, struct registration, poll_timer);
    if (!registration->link.is_open) {
        tracker_link_open(&registration->link);
        return;
    }
    if (registration->match_key)
        tracker_link_queue_request(&registration->link, json_pack("[i]", TRACKER_PENDING_KEYS));
    else
        queue_report(registration);
    tracker_link_flush(&registration->link);
    timer_arm(timer, POLL_SECONDS);
}

static void on_open(struct tracker_link *link)
{
    struct registration *registration = CONTAINER_OF(link, struct registration, link);
    union address local = get_local_address(stream_get_fd(&link->stream));
    if (registration->handlers->set_address(registration, &local) < 0) {
        tracker_link_close(link);
        on_lost(link);
        return;
    }
    if (registration->last_error)
        log_info("reconnected to the tracker");
    free(registration->last_error);
    registration->last_error = nullptr;
    publish_state(registration);
    timer_arm(&registration->poll_timer, POLL_SECONDS);
}

static bool contains_match_key(const json_t *keys, const char *match_key)
{
    size_t index;
    json_t *key;
    json_array_foreach (keys, index, key)
        if (json_is_string(key) && string_equal(json_string_value(key), match_key))
            return true;
    return false;
}

static void on_reply(struct tracker_link *link, json_t *reply)
{
    struct registration *registration = CONTAINER_OF(link, struct registration, link);
    /* A report cancels earlier offers on rpcstack's tracker. TVM's drops them only with the link.
     */
    if (registration->withdrawn_key && contains_match_key(reply, registration->withdrawn_key)) {
        tracker_link_close(link);
        timer_arm(&registration->poll_timer, 0);
        return;
    }
    /* With more replies pending, this one may predate the current match key. */
    if (link->pending_reply_count > 0 || !registration->match_key)
        return;
    if (registration->handlers->on_offered)
        registration->handlers->on_offered(registration);
    if (json_is_array(reply) && !contains_match_key(reply, registration->match_key) &&
        !ev_is_active(&registration->unused_timer))
        timer_arm(&registration->unused_timer, UNUSED_TIMEOUT_SECONDS);
}

static void on_unused_timeout(struct ev_loop *, ev_timer *timer, int)
{
    struct registration *registration = CONTAINER_OF(timer, struct registration, unused_timer);
    log_warning("a client was granted the device but never connected; offering it again");
    registration->unused_streak++;
    if (registration->handlers->on_unused)
        registration->handlers->on_unused();
    publish_state(registration);
}

void registration_start(struct registration *registration, const struct endpoint *tracker,
                        const char *key, const struct registration_handlers *handlers)
{
    *registration = (struct registration){
        .handlers = handlers,
        .key = key,
        .link = {on_open, on_reply, on_lost, *tracker, REPLY_TIMEOUT_SECONDS},
    };
    generate_random_hex(registration->id, sizeof registration->id);
    ev_init(&registration->poll_timer, on_poll_timer);
    ev_init(&registration->unused_timer, on_unused_timeout);
    tracker_link_open(&registration->link);
}

void registration_stop(struct registration *registration)
{
    tracker_link_close(&registration->link);
    ev_timer_stop(event_loop, &registration->poll_timer);
    clear_match_key(registration);
    free(registration->withdrawn_key);
    free(registration->last_error);
    registration->withdrawn_key = registration->last_error = nullptr;
}

void registration_advertise(struct registration *registration, const struct endpoint *custom,
                            const union address *listener, const union address *local)
{
    struct endpoint *advertised = &registration->advertised;
    struct label host = address_format_host(listener);
    *advertised = *custom;
    if (!advertised->port)
        advertised->port = address_get_port(listener);
    if (!*advertised->host && !address_is_wildcard(listener) &&
        !string_equal(host.text, address_format_host(local).text))
        memcpy(advertised->host, host.text, sizeof advertised->host);
}

void registration_offer(struct registration *registration)
{
    registration->is_offered = true;
    publish_state(registration);
}

void registration_withdraw(struct registration *registration)
{
    registration->is_offered = false;
    bool was_offered = registration->match_key;
    if (was_offered) {
        free(registration->withdrawn_key);
        registration->withdrawn_key = copy_string(registration->match_key);
    }
    clear_match_key(registration);
    publish_state(registration);
    if (was_offered && registration->link.is_open) {
        tracker_link_queue_request(&registration->link, json_pack("[i]", TRACKER_PENDING_KEYS));
        tracker_link_flush(&registration->link);
    }
}

bool registration_claim(struct registration *registration, const char *match_key)
{
    const char *expected = registration->match_key;
    if (!expected || strlen(match_key) != strlen(expected))
        return false;
    /* In constant time, so that timing does not reveal the length of a correct prefix. */
    int difference = 0;
    for (size_t i = 0; expected[i]; i++)
        difference |= expected[i] ^ match_key[i];
    if (difference)
        return false;
    registration->is_offered = false;
    registration->unused_streak = 0;
    clear_match_key(registration);
    return true;
}
