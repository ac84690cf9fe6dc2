/* Drives libmicrohttpd from the event loop. */
#include "net/http.h"

#include "base/error.h"
#include "base/lazy.h"
#include "net/listener.h"

#include <microhttpd.h>

enum { CONNECTION_COUNT_MAX = 1024, IDLE_TIMEOUT_SECONDS = 30 };

#define FUNCTIONS(X)                                                                               \
    X(MHD_start_daemon)                                                                            \
    X(MHD_get_daemon_info)                                                                         \
    X(MHD_add_connection)                                                                          \
    X(MHD_run)                                                                                     \
    X(MHD_get_timeout)                                                                             \
    X(MHD_lookup_connection_value)                                                                 \
    X(MHD_suspend_connection)                                                                      \
    X(MHD_resume_connection)                                                                       \
    X(MHD_create_response_from_buffer)                                                             \
    X(MHD_create_response_for_upgrade)                                                             \
    X(MHD_add_response_header)                                                                     \
    X(MHD_queue_response)                                                                          \
    X(MHD_destroy_response)                                                                        \
    X(MHD_upgrade_action)
LAZY_LIBRARY(mhd, "libmicrohttpd.so.12", FUNCTIONS)

struct http_request {
    struct MHD_Connection *connection;
    bool is_deferred;
};

static struct {
    struct listener listener;
    http_handler *handler;
    struct MHD_Daemon *daemon;
    ev_io events;
    ev_timer run_timer;
} http;

static void schedule_run()
{
    timer_arm(&http.run_timer, 0);
}

static void run_daemon()
{
    ev_timer_stop(event_loop, &http.run_timer);
    mhd.MHD_run(http.daemon);
    MHD_UNSIGNED_LONG_LONG milliseconds;
    if (!ev_is_active(&http.run_timer) &&
        mhd.MHD_get_timeout(http.daemon, &milliseconds) == MHD_YES)
        timer_arm(&http.run_timer, (double)milliseconds / 1e3);
}

static void on_events(struct ev_loop *, ev_io *, int)
{
    run_daemon();
}

static void on_run_timer(struct ev_loop *, ev_timer *, int)
{
    run_daemon();
}

const char *http_get_header(const struct http_request *request, const char *name)
{
    return mhd.MHD_lookup_connection_value(request->connection, MHD_HEADER_KIND, name);
}

static void queue_response(struct http_request *request, unsigned status,
                           struct MHD_Response *response)
{
    mhd.MHD_queue_response(request->connection, status, response);
    mhd.MHD_destroy_response(response);
    if (request->is_deferred)
        mhd.MHD_resume_connection(request->connection);
    free(request);
    schedule_run();
}

void http_defer(struct http_request *request)
{
    request->is_deferred = true;
    mhd.MHD_suspend_connection(request->connection);
}

void http_respond(struct http_request *request, unsigned status, const char *type, const char *body)
{
    struct MHD_Response *response = check_allocation(
        mhd.MHD_create_response_from_buffer(strlen(body), (void *)body, MHD_RESPMEM_MUST_COPY));
    mhd.MHD_add_response_header(response, "Content-Type", type);
    mhd.MHD_add_response_header(response, "Cache-Control", "no-store");
    mhd.MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    mhd.MHD_add_response_header(response, "Content-Security-Policy",
                                "default-src 'none'; connect-src 'self'; img-src data:; "
                                "script-src 'unsafe-inline'; style-src 'unsafe-inline'");
    if (status == MHD_HTTP_UPGRADE_REQUIRED)
        mhd.MHD_add_response_header(response, "Sec-WebSocket-Version", WEBSOCKET_VERSION);
    queue_response(request, status, response);
}

static void on_upgrade(void *callback, struct MHD_Connection *, void *, const char *buffered_data,
                       size_t buffered_size, MHD_socket fd,
                       struct MHD_UpgradeResponseHandle *handle)
{
    void (*on_upgraded)(const struct http_upgrade *) = callback;
    on_upgraded(&(struct http_upgrade){fd, buffered_data, buffered_size, handle});
}

void http_upgrade(struct http_request *request, const char *accept_key,
                  void (*on_upgraded)(const struct http_upgrade *))
{
    struct MHD_Response *response =
        check_allocation(mhd.MHD_create_response_for_upgrade(on_upgrade, (void *)on_upgraded));
    mhd.MHD_add_response_header(response, "Upgrade", "websocket");
    mhd.MHD_add_response_header(response, "Sec-WebSocket-Accept", accept_key);
    queue_response(request, MHD_HTTP_SWITCHING_PROTOCOLS, response);
}

void http_upgrade_close(void *handle)
{
    mhd.MHD_upgrade_action(handle, MHD_UPGRADE_ACTION_CLOSE);
    schedule_run();
}

static enum MHD_Result on_request(void *, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *, const char *, size_t *body_size,
                                  void **request_state)
{
    bool is_read = string_equal(method, "GET") || string_equal(method, "HEAD");
    /* The first call comes before any body; responding to it would disable keep-alive. */
    if (is_read && !*request_state) {
        *request_state = connection;
        return MHD_YES;
    }
    if (*body_size > 0)
        return MHD_NO;
    struct http_request *request = NEW(struct http_request);
    request->connection = connection;
    if (is_read)
        http.handler(request, path);
    else
        http_respond(request, MHD_HTTP_METHOD_NOT_ALLOWED, "text/plain",
                     "Only GET and HEAD are supported.\n");
    return MHD_YES;
}

int http_load_library()
{
    if (http.daemon)
        return 0;
    if (mhd_open() < 0)
        return -1;
    http.daemon = mhd.MHD_start_daemon(
        MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME | MHD_ALLOW_UPGRADE, 0,
        nullptr, nullptr, on_request, nullptr, MHD_OPTION_CONNECTION_LIMIT, CONNECTION_COUNT_MAX,
        MHD_OPTION_CONNECTION_TIMEOUT, IDLE_TIMEOUT_SECONDS, MHD_OPTION_END);
    if (!http.daemon)
        return fail("cannot start the HTTP server: %m");
    ev_io_init(&http.events, on_events,
               mhd.MHD_get_daemon_info(http.daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd, EV_READ);
    ev_io_start(event_loop, &http.events);
    ev_init(&http.run_timer, on_run_timer);
    return 0;
}

static void on_connection(int fd)
{
    if (http_load_library() < 0) {
        listener_log_error(&http.listener, get_error_message());
        close(fd);
        return;
    }
    union address peer = get_peer_address(fd);
    mhd.MHD_add_connection(http.daemon, fd, &peer.any, sizeof peer);
    schedule_run();
}

int http_open(int listener, const char *allow, double keep_alive, http_handler *handler)
{
    http.handler = handler;
    return listener_open(&http.listener, listener, allow, keep_alive, on_connection);
}
