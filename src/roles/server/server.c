/* Offers the device, admits its clients, and handles the supervisor's messages. */
#include "roles/server/server.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "board/host/remote_slot.h"
#include "config/board.h"
#include "net/bind.h"
#include "os/hangup.h"
#include "os/socket.h"
#include "protocol/tvm/device_state.h"
#include "protocol/tvm/handshake_listener.h"
#include "protocol/tvm/registration.h"
#include "roles/role.h"
#include "roles/server/proxy_link.h"
#include "roles/server/session_stats.h"
#include "slot/local_slot.h"

#include <utlist.h>

enum { WAITING_CLIENTS_MAX = 512, TEXT_MAX = 1024 };

/* A client whose key matched, and which waits for the device. */
struct waiting_client {
    int fd;
    struct session_params params;
    bool has_waited;
    struct hangup hangup;
    struct waiting_client *prev, *next;
};

static struct {
    const struct settings *settings;
    const char *name;
    const struct slot *slot;
    const struct ports *reserved_ports;
    struct registration registration;
    union address bound_address;
    bool follows_tracker_route; /* it listens on the local address of its tracker connection */
    int last_port;
    double lost_since; /* or 0 while its board can be reached */
    struct waiting_client *clients;
    size_t client_count;
    bool is_offered, is_draining, is_retiring, is_stopping;
} server;

static bool has_tracker()
{
    return *server.settings->tracker.host && !server.settings->through_proxy;
}

static struct session_params create_session_params(int fd, const struct handshake *handshake)
{
    union address peer = get_peer_address(fd);
    struct session_params params = {.peer = address_format(&peer),
                                    .timeout = handshake->timeout,
                                    .idle_timeout = handshake->idle_timeout};
    generate_random_hex(params.id, sizeof params.id);
    return params;
}

static void serve_from_proxy(int fd, const struct handshake *handshake)
{
    struct session_params params = create_session_params(fd, handshake);
    server.is_offered = false;
    server.slot->serve_client(fd, &params);
}

static struct waiting_client dequeue_client(struct waiting_client *client)
{
    AUTO_FREE struct waiting_client *dequeued = client;
    if (client->has_waited)
        hangup_unwatch(client->fd);
    DL_DELETE(server.clients, client);
    server.client_count--;
    return *dequeued;
}

static void on_client_hangup(struct hangup *hangup)
{
    close(dequeue_client(CONTAINER_OF(hangup, struct waiting_client, hangup)).fd);
}

static void offer_device()
{
    server.is_offered = true;
    if (server.settings->through_proxy)
        proxy_link_start(server.settings, serve_from_proxy);
    else if (has_tracker())
        registration_offer(&server.registration);
    else
        role_report_ready();
}

static void withdraw_offer()
{
    server.is_offered = false;
    if (server.settings->through_proxy)
        proxy_link_stop();
    else if (has_tracker())
        registration_withdraw(&server.registration);
}

static void update_lost_time()
{
    if (!server.slot->get_error())
        server.lost_since = 0;
    else if (server.lost_since == 0)
        server.lost_since = get_monotonic_seconds();
}

/* Called whenever the slot, the waiting clients or the drain state have changed. */
static void update_server()
{
    update_lost_time();
    while (server.slot->get_error() && server.clients)
        handshake_listener_reject(dequeue_client(server.clients).fd, HANDSHAKE_MISMATCH,
                                  "the board cannot be reached");
    while (server.slot->is_free() && server.clients && !(server.is_draining && !has_tracker())) {
        struct waiting_client client = dequeue_client(server.clients);
        if (client.has_waited && is_peer_closed(client.fd)) {
            close(client.fd);
            continue;
        }
        AUTO_FREE char *key = format_string("server:%s", server.settings->key);
        handshake_send(client.fd, key);
        server.slot->serve_client(client.fd, &client.params);
    }
    if (server.is_retiring && !server.slot->has_session()) {
        server.slot->close();
    } else if (server.slot->is_free() && server.is_draining) {
        withdraw_offer();
        role_report_ready(); /* a drained server is ready without an offer */
    } else if (server.slot->is_free() && !server.is_offered) {
        offer_device();
    } else if (server.slot->get_error()) {
        withdraw_offer();
    }
}

static void on_handshake(int fd, const struct handshake *handshake)
{
    if (server.client_count == WAITING_CLIENTS_MAX) {
        handshake_listener_reject(fd, HANDSHAKE_MISMATCH, "too many clients are waiting already");
        return;
    }
    if (handshake->from_server ||
        !(has_tracker() ? registration_claim(&server.registration, handshake->name)
                        : string_equal(handshake->name, server.settings->key))) {
        handshake_listener_reject(fd, HANDSHAKE_MISMATCH, "the client's key does not match");
        return;
    }
    struct waiting_client *client = NEW(struct waiting_client);
    *client = (struct waiting_client){.fd = fd, .params = create_session_params(fd, handshake)};
    client->has_waited = !server.slot->is_free() || server.is_draining;
    if (client->has_waited)
        hangup_watch(&client->hangup, fd, on_client_hangup);
    DL_APPEND(server.clients, client);
    server.client_count++;
    server.is_offered = false;
    update_server();
}

static int start_listener(int listener)
{
    handshake_listener_close();
    server.bound_address = get_local_address(listener);
    server.last_port = address_get_port(&server.bound_address);
    if (has_tracker() &&
        check_custom_address(&server.settings->custom_addr, &server.bound_address) < 0)
        return -1;
    return handshake_listener_open(listener, server.settings, on_handshake);
}

static int listen_at(const char *host)
{
    const struct settings *settings = server.settings;
    int fd = server.last_port ? listen_on(host, server.last_port, 0, server.reserved_ports) : -1;
    if (fd < 0)
        fd = listen_on(host, (int)settings->port, (int)settings->port_end, server.reserved_ports);
    if (fd < 0 || start_listener(fd) < 0)
        return -1;
    role_send(&(struct control){CONTROL_ADDRESS, .address = {host, server.last_port}});
    return 0;
}

static int advertise_address(struct registration *registration, const union address *local)
{
    struct label host = address_format_host(local);
    if (server.follows_tracker_route &&
        !string_equal(host.text, address_format_host(&server.bound_address).text) &&
        listen_at(host.text) < 0) {
        role_exit_fatal();
        return -1;
    }
    registration_advertise(registration, &server.settings->custom_addr, &server.bound_address,
                           local);
    return 0;
}

static void add_text(json_t *report, const char *member, const char *text)
{
    AUTO_FREE char *printable_text = text ? escape_prefix(text, TEXT_MAX) : nullptr;
    if (printable_text)
        json_object_set_new(report, member, json_string(printable_text));
}

static json_t *describe_device(struct registration *)
{
    const char *state = device_state_get_name(device_state_compute(&(struct device_condition){
        .is_lost = server.slot->get_error(),
        .is_held = server.slot->has_session(),
        .is_drained = server.is_draining,
        .is_offered = server.slot->is_free(),
        .unused_streak = server.registration.unused_streak,
    }));
    json_t *report = json_pack("{ss ss so* so*}", "name", server.name, "state", state, "leaving",
                               server.is_retiring ? json_true() : nullptr, "stopping",
                               server.is_stopping ? json_true() : nullptr);
    add_text(report, "board", get_board_host(server.settings));
    add_text(report, "trouble", server.slot->get_error());
    session_stats_describe(report);
    server.slot->describe(report);
    return report;
}

static json_t *create_report()
{
    json_t *description = describe_device(nullptr);
    update_lost_time();
    if (server.lost_since > 0)
        json_object_set_new(description, "lost_seconds",
                            json_from_seconds(get_monotonic_seconds() - server.lost_since));
    else
        add_text(description, "trouble", server.registration.last_error);
    session_stats_describe_totals(description);
    return description;
}

static void set_drain_state(enum control_kind command)
{
    server.is_retiring |= command == CONTROL_RETIRE;
    server.is_draining = server.is_retiring || command == CONTROL_DRAIN;
    log_info("%s", server.is_draining ? "taking no more sessions" : "taking sessions again");
    if (server.is_retiring)
        handshake_listener_close(); /* new clients wait in the listen backlog for the next server */
    if (server.is_draining)
        withdraw_offer();
    update_server();
    if (server.is_retiring && server.slot->has_session())
        role_send_event(CONTROL_IN_SESSION);
}

static void handle_control_message(const struct control *message)
{
    enum control_kind kind = message->kind;
    if (kind == CONTROL_KICK)
        server.slot->abort_session(OUTCOME_KICKED,
                                   "an operator ended this session (rpcstack kick)");
    else if (kind == CONTROL_DRAIN || kind == CONTROL_RESUME || kind == CONTROL_RETIRE)
        set_drain_state(kind);
}

static void on_offered(struct registration *)
{
    role_report_ready();
}

static void report_start_phase(const char *phase)
{
    role_send(&(struct control){CONTROL_START_PHASE, .start_phase = phase});
}

static void report_start_delay()
{
    role_send(&(struct control){CONTROL_START_DELAY});
}

static int start_server(const struct setup *setup, int listener)
{
    const struct settings *settings = &setup->settings;
    static const struct registration_handlers handlers = {
        advertise_address, on_offered, describe_device, role_report_awaiting_peer,
        session_stats_record_unused_grant};
    static const struct slot_handlers slot_handlers = {
        .on_change = update_server,
        .on_session_end = session_stats_record,
        .on_fatal_error = role_exit_fatal,
        .on_unreachable = role_report_awaiting_peer,
        .on_start_phase = report_start_phase,
        .on_start_delay = report_start_delay,
    };
    server.slot = has_board(settings) ? &remote_slot : &local_slot;
    server.settings = settings;
    server.name = setup->name;
    server.reserved_ports = setup->reserved_ports;
    server.last_port = setup->port;
    server.follows_tracker_route = listener < 0;
    server.is_draining = setup->drained;
    if (has_tracker())
        registration_start(&server.registration, &settings->tracker, settings->key, &handlers);
    session_stats_init();
    if (hangups_open() < 0 || server.slot->open(settings, &slot_handlers) < 0 ||
        (listener >= 0 && start_listener(listener) < 0))
        return -1;
    return 0;
}

static void stop_server()
{
    server.is_stopping = true;
    if (server.slot->has_session())
        withdraw_offer(); /* tells the tracker that the session's end is no fault of the device */
    handshake_listener_close();
    proxy_link_stop();
    registration_stop(&server.registration);
    server.slot->close();
}

static void handle_child_exit(pid_t pid, int wait_status)
{
    server.slot->handle_exit(pid, wait_status);
}

static int server_main(int channel)
{
    static const struct role role = {.start = start_server,
                                     .stop = stop_server,
                                     .on_message = handle_control_message,
                                     .report = create_report,
                                     .on_child_exit = handle_child_exit};
    return role_run(&role, channel);
}

const struct entry server_entry = {"server", server_main};
