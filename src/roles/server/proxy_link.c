/* Connects to the proxy, and waits there to be paired with a client. */
#include "roles/server/proxy_link.h"

#include "base/error.h"
#include "base/log.h"
#include "net/dial.h"
#include "os/socket.h"
#include "roles/role.h"

constexpr double CONNECT_TIMEOUT_SECONDS = 2.5;
constexpr double RETRY_SECONDS = 0.5;

static struct {
    const struct settings *settings;
    void (*on_client)(int fd, const struct handshake *handshake);
    struct endpoint proxy;
    struct dial dial;
    struct handshake_reader handshake_reader;
    ev_timer retry;
    int fd;
    char *last_error; /* logged once, however often it recurs */
} state = {.fd = -1};

static void schedule_retry()
{
    if (is_new_error(&state.last_error))
        log_warning("proxy %s: %s; trying again",
                    endpoint_format(state.proxy.host, state.proxy.port).text, get_error_message());
    role_report_awaiting_peer();
    close_fd(&state.fd);
    timer_arm(&state.retry, RETRY_SECONDS);
}

static void on_handshake(struct handshake_reader *, const struct handshake *client)
{
    if (!client) {
        schedule_retry();
        return;
    }
    free(state.last_error);
    state.last_error = nullptr;
    state.on_client(take_fd(&state.fd), client);
}

static void on_connected(struct dial *, int fd)
{
    if ((state.fd = fd) < 0) {
        schedule_retry();
        return;
    }
    AUTO_FREE char *key = format_string("server:%s", state.settings->key);
    configure_connection(fd, state.settings->keep_alive);
    handshake_send(fd, key);
    handshake_reader_start(&state.handshake_reader, fd, 0, on_handshake);
    role_report_ready();
}

static void on_retry_timer(struct ev_loop *, ev_timer *, int)
{
    dial_start(&state.dial, &state.proxy, CONNECT_TIMEOUT_SECONDS, on_connected);
}

void proxy_link_start(const struct settings *settings,
                      void (*on_client)(int fd, const struct handshake *handshake))
{
    state.settings = settings;
    state.on_client = on_client;
    state.proxy = *settings->host.host ? settings->host : (struct endpoint){.host = LOOPBACK};
    state.proxy.port = (int)settings->port;
    ev_init(&state.retry, on_retry_timer);
    ev_invoke(event_loop, &state.retry, EV_TIMER);
}

void proxy_link_stop()
{
    dial_cancel(&state.dial);
    handshake_reader_cancel(&state.handshake_reader);
    ev_timer_stop(event_loop, &state.retry);
    close_fd(&state.fd);
}
