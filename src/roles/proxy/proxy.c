/* Keeps servers and clients waiting by key, and relays between each pair. */
#include "roles/proxy/proxy.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "net/bind.h"
#include "net/relay.h"
#include "os/socket.h"
#include "protocol/tvm/handshake_listener.h"
#include "protocol/tvm/registration.h"
#include "roles/role.h"

#include <utlist.h>

enum { WAITER_COUNT_MAX = 4096 };
constexpr double WAIT_TIMEOUT_SECONDS = 600; /* without a tracker, as in TVM */

/* The connection that arrived first. After pairing, it represents both. */
struct proxy_endpoint {
    int fd, peer_fd;
    union address address;
    struct handshake handshake;
    ev_io close_watcher;
    ev_timer deadline;
    /* With a tracker, each server has a link of its own, so that its offer ends with its
     * connection. */
    struct registration *registration;
    struct relay relay;
    double session_start_time;
    bool has_ended;
    struct proxy_endpoint *prev, *next;
};

struct endpoint_registration {
    struct registration registration;
    const struct proxy_endpoint *endpoint;
};

static struct {
    const struct settings *settings;
    union address bound;
    struct proxy_endpoint *waiters;
    size_t waiter_count;
} proxy;

static void stop_waiting(struct proxy_endpoint *endpoint)
{
    ev_io_stop(event_loop, &endpoint->close_watcher);
    ev_timer_stop(event_loop, &endpoint->deadline);
    DL_DELETE(proxy.waiters, endpoint);
    proxy.waiter_count--;
}

static void close_endpoint(struct proxy_endpoint *endpoint)
{
    endpoint->has_ended = true;
    if (endpoint->registration) {
        if (endpoint->peer_fd >= 0)
            registration_withdraw(endpoint->registration); /* reports the session's end */
        registration_stop(endpoint->registration);
        free(endpoint->registration);
    }
    close_fd(&endpoint->fd);
    close_fd(&endpoint->peer_fd);
    free(endpoint);
}

static void on_relay_end(struct relay *relay)
{
    struct proxy_endpoint *endpoint = CONTAINER_OF(relay, struct proxy_endpoint, relay);
    log_info("a session ended after %.3f s",
             get_monotonic_seconds() - endpoint->session_start_time);
    close_endpoint(endpoint);
}

static void pair_endpoints(struct proxy_endpoint *endpoint, int fd,
                           const struct handshake *handshake)
{
    stop_waiting(endpoint);
    endpoint->peer_fd = fd;
    endpoint->session_start_time = get_monotonic_seconds();
    if (relay_start(&endpoint->relay, endpoint->fd, fd, on_relay_end) < 0) {
        log_error("%s", get_error_message());
        close_endpoint(endpoint);
        return;
    }
    handshake_send(endpoint->fd, handshake->key);
    handshake_send(fd, endpoint->handshake.key);
}

/* A waiter sends nothing, so a readable socket means end of stream or a protocol error. */
static void on_waiter_closed(struct ev_loop *, ev_io *watcher, int)
{
    struct proxy_endpoint *endpoint = CONTAINER_OF(watcher, struct proxy_endpoint, close_watcher);
    stop_waiting(endpoint);
    close_endpoint(endpoint);
}

static void on_deadline(struct ev_loop *loop, ev_timer *timer, int)
{
    struct proxy_endpoint *endpoint = CONTAINER_OF(timer, struct proxy_endpoint, deadline);
    handshake_reject(endpoint->fd, HANDSHAKE_MISMATCH);
    on_waiter_closed(loop, &endpoint->close_watcher, 0);
}

static int set_address(struct registration *registration, const union address *local)
{
    registration_advertise(registration, &proxy.settings->custom_addr, &proxy.bound, local);
    return 0;
}

static json_t *create_report(struct registration *registration)
{
    const struct proxy_endpoint *endpoint =
        ((struct endpoint_registration *)registration)->endpoint;
    enum device_state state = device_state_compute(
        &(struct device_condition){.is_held = endpoint->peer_fd >= 0, .is_offered = true});
    double seconds =
        endpoint->has_ended ? get_monotonic_seconds() - endpoint->session_start_time : 0;
    return json_pack(
        "{ss sb ss ss si so}", "name", "proxied", "proxied", true, "board",
        address_format_host(&endpoint->address).text, "state", device_state_get_name(state),
        "sessions", endpoint->has_ended, "last",
        session_end_encode(&(struct session_end){OUTCOME_UNKNOWN, .seconds = seconds}));
}

static void register_server(struct proxy_endpoint *endpoint)
{
    static const struct registration_handlers handlers = {set_address, nullptr, create_report};
    struct endpoint_registration *endpoint_registration = NEW(struct endpoint_registration);
    endpoint_registration->endpoint = endpoint;
    endpoint->registration = &endpoint_registration->registration;
    registration_start(endpoint->registration, &proxy.settings->tracker, endpoint->handshake.name,
                       &handlers);
    registration_offer(endpoint->registration);
}

static void add_waiter(int fd, const struct handshake *handshake)
{
    struct proxy_endpoint *endpoint = NEW(struct proxy_endpoint);
    *endpoint = (struct proxy_endpoint){
        .fd = fd, .peer_fd = -1, .address = get_peer_address(fd), .handshake = *handshake};
    DL_APPEND(proxy.waiters, endpoint);
    proxy.waiter_count++;
    ev_io_init(&endpoint->close_watcher, on_waiter_closed, fd, EV_READ);
    ev_io_start(event_loop, &endpoint->close_watcher);
    ev_init(&endpoint->deadline, on_deadline);
    if (*proxy.settings->tracker.host)
        register_server(endpoint);
    else
        timer_arm(&endpoint->deadline, WAIT_TIMEOUT_SECONDS);
}

static struct proxy_endpoint *find_waiter(const struct handshake *handshake)
{
    struct proxy_endpoint *endpoint, *next;
    DL_FOREACH_SAFE (proxy.waiters, endpoint, next) {
        if (endpoint->registration
                ? handshake->from_server ||
                      !registration_claim(endpoint->registration, handshake->name)
                : !string_equal(endpoint->handshake.name, handshake->name))
            continue;
        if (!is_peer_closed(endpoint->fd))
            return endpoint;
        on_waiter_closed(event_loop, &endpoint->close_watcher, 0);
    }
    return nullptr;
}

static void on_handshake(int fd, const struct handshake *handshake)
{
    bool has_tracker = *proxy.settings->tracker.host;
    struct proxy_endpoint *waiter = find_waiter(handshake);
    if (waiter && waiter->handshake.from_server != handshake->from_server)
        pair_endpoints(waiter, fd, handshake);
    else if (waiter)
        handshake_listener_reject(fd, HANDSHAKE_DUPLICATE,
                                  "a connection with the same key is already waiting");
    else if (has_tracker && !handshake->from_server)
        handshake_listener_reject(fd, HANDSHAKE_MISMATCH, "the handshake's key matches no offer");
    else if (has_tracker && setting_check("key", handshake->name) < 0)
        handshake_listener_reject(fd, HANDSHAKE_MISMATCH, get_error_message());
    else if (proxy.waiter_count == WAITER_COUNT_MAX)
        handshake_listener_reject(fd, HANDSHAKE_MISMATCH,
                                  "the limit of waiting connections is reached");
    else
        add_waiter(fd, handshake);
}

static int start_proxy(const struct setup *setup, int listener)
{
    const struct settings *settings = &setup->settings;
    proxy.settings = settings;
    proxy.bound = get_local_address(listener);
    if ((*settings->tracker.host &&
         check_custom_address(&settings->custom_addr, &proxy.bound) < 0) ||
        handshake_listener_open(listener, settings, on_handshake) < 0)
        return -1;
    role_report_ready();
    return 0;
}

static int proxy_main(int channel)
{
    static const struct role role = {.has_many_connections = true, .start = start_proxy};
    return role_run(&role, channel);
}

const struct entry proxy_entry = {"proxy", proxy_main};
