/* Routes requests, and asks the supervisor for the status. */
#include "roles/web/web.h"

#include "base/error.h"
#include "net/host_header.h"
#include "net/http.h"
#include "roles/role.h"
#include "roles/web/metrics.h"

#include <sys/resource.h>
#include <utlist.h>

static const unsigned char live_page[] = {
#embed "page.html" suffix(, 0)
};

/* The minimum time between status requests, whatever the number of HTTP clients. */
constexpr double POLL_INTERVAL_SECONDS = 0.5;

struct waiter {
    struct http_request *request;
    void (*respond)(struct http_request *, struct stack_status *status);
    struct waiter *next;
};

static struct {
    const struct settings *settings;
    struct waiter *current_waiters; /* for the pending status request */
    struct waiter *next_waiters;
    ev_timer poll_timer;
    double last_poll_time;
} web;

static void respond_with_error(struct http_request *request)
{
    http_respond(request, 500, "text/plain", get_error_message());
}

static void respond_with_status(struct http_request *request, struct stack_status *status)
{
    AUTO_FREE char *text =
        check_allocation(json_dumps(status->document, JSON_COMPACT | JSON_REAL_PRECISION(12)));
    http_respond(request, 200, "application/json", text);
}

static void respond_with_metrics(struct http_request *request, struct stack_status *status)
{
    AUTO_FREE char *text = format_metrics(status);
    if (!text)
        respond_with_error(request);
    else
        http_respond(request, 200, "text/plain; version=0.0.4; charset=utf-8", text);
}

static void respond_with_health(struct http_request *request, struct stack_status *status)
{
    for (size_t i = 0; i < status->child_count; i++) {
        const struct child_status *child = &status->children[i];
        if (child->state != STATUS_READY && child->state != STATUS_STOPPING) {
            AUTO_FREE char *text =
                format_string("%s is %s\n", child->name, child_status_get_state_name(child->state));
            http_respond(request, 503, "text/plain", text);
            return;
        }
    }
    http_respond(request, 200, "text/plain", "ok\n");
}

static void schedule_poll()
{
    if (web.next_waiters && !web.current_waiters && !ev_is_active(&web.poll_timer))
        timer_arm(&web.poll_timer,
                  MAX(web.last_poll_time + POLL_INTERVAL_SECONDS - get_monotonic_seconds(), 0));
}

static void on_poll_timer(struct ev_loop *, ev_timer *, int)
{
    web.current_waiters = web.next_waiters;
    web.next_waiters = nullptr;
    web.last_poll_time = get_monotonic_seconds();
    role_send_event(CONTROL_STATUS_REQUEST);
}

static void on_control_message(const struct control *message)
{
    if (message->kind != CONTROL_STATUS)
        return;
    AUTO_STACK_STATUS status = {};
    bool is_valid = stack_status_decode(message->status, &status) == 0;
    struct waiter *waiter, *next;
    LL_FOREACH_SAFE (web.current_waiters, waiter, next) {
        if (is_valid)
            waiter->respond(waiter->request, &status);
        else
            respond_with_error(waiter->request);
        free(waiter);
    }
    web.current_waiters = nullptr;
    schedule_poll();
}

static void on_request(struct http_request *request, const char *path)
{
    struct waiter route = {request, string_equal(path, "/status.json") ? respond_with_status
                                    : string_equal(path, "/metrics")   ? respond_with_metrics
                                    : string_equal(path, "/healthz")   ? respond_with_health
                                                                       : nullptr};
    if (!host_header_is_allowed(http_get_header(request, "Host"), web.settings->host.host,
                                web.settings->allow_host)) {
        http_respond(request, 403, "text/plain",
                     "The Host header is not a known name of this machine. Use its address, or "
                     "add the name to --allow-host.\n");
    } else if (string_equal(path, "/")) {
        http_respond(request, 200, "text/html; charset=utf-8", (const char *)live_page);
    } else if (!route.respond) {
        http_respond(request, 404, "text/plain",
                     "The paths are /, /status.json, /metrics and /healthz.\n");
    } else {
        struct waiter *waiter = NEW(struct waiter);
        *waiter = route;
        LL_PREPEND(web.next_waiters, waiter);
        http_defer(request);
        schedule_poll();
    }
}

static int start_web(const struct setup *setup, int listener)
{
    const struct settings *settings = &setup->settings;
    web.settings = settings;
    ev_init(&web.poll_timer, on_poll_timer);
    setpriority(PRIO_PROCESS, 0, 19); /* so as not to disturb a kernel that is being timed */
    if (http_load_library() < 0 ||
        http_open(listener, settings->allow, settings->keep_alive, on_request) < 0)
        return -1;
    role_report_ready();
    return 0;
}

static int web_main(int channel)
{
    static const struct role role = {
        .has_many_connections = true, .start = start_web, .on_message = on_control_message};
    return role_run(&role, channel);
}

const struct entry web_entry = {"web", web_main};
