/* Finds the requests that wait for a key without usable devices, or behind an idle holder. */
#include "roles/tracker/wait_reasons.h"

#include "base/log.h"
#include "base/strings.h"
#include "net/local_client.h"

enum { LINES_PER_SECOND = 10, LISTED_KEY_COUNT_MAX = 20 };
constexpr double WAIT_THRESHOLD_SECONDS = 1;
constexpr double IDLE_THRESHOLD_SECONDS = 5;
constexpr double HELD_THRESHOLD_SECONDS = 30; /* for a server that reports no idle time */

static char *describe_unknown_key(const struct registry *registry)
{
    AUTO_STRINGS keys = {};
    for (const struct pool *pool = registry->pools; pool && keys.count <= LISTED_KEY_COUNT_MAX;
         pool = pool->hh.next)
        strings_add(&keys, keys.count < LISTED_KEY_COUNT_MAX ? pool->key : "and more");
    AUTO_FREE char *list = join_strings(&keys, ", ");
    return format_string("no device has that key; the keys that exist are: %s",
                         keys.count ? list : "none");
}

static char *describe_holder(const struct device *device)
{
    const char *address = device->report.holder;
    struct label granted_host = address_format_host(&device->grant.holder);
    struct local_client client;
    find_local_client(device->address, address, &client);
    const char *details[] = {address ? address : granted_host.text, device->grant.user,
                             client.account, client.program};
    AUTO_STRINGS known_details = {};
    for (size_t i = 0; i < COUNT(details); i++)
        if (details[i] && *details[i])
            strings_add(&known_details, details[i]);
    return join_strings(&known_details, ", ");
}

/* Returns nullptr unless the device is held beyond a threshold. */
static char *describe_idle_holder(const struct device *device)
{
    double idle_seconds = device_get_idle_seconds(device);
    bool reports_idle_time = idle_seconds >= 0;
    double seconds =
        reports_idle_time ? idle_seconds : get_monotonic_seconds() - device->transition_time;
    if (!device_is_held(device) ||
        seconds < (reports_idle_time ? IDLE_THRESHOLD_SECONDS : HELD_THRESHOLD_SECONDS))
        return nullptr;
    AUTO_FREE char *holder = describe_holder(device);
    return reports_idle_time
               ? format_string("%s has been idle for %.0f s, held by %s", device->name, seconds,
                               holder)
               : format_string("%s has been held for %.0f s by %s", device->name, seconds, holder);
}

char *describe_wait_reason(const struct registry *registry, const char *key)
{
    const struct pool *pool = registry_find_pool(registry, key);
    if (!pool)
        return describe_unknown_key(registry);
    bool any_in_service = false, any_reachable = false;
    FOR_EACH_POOL_DEVICE (pool, device) {
        if (!device->health.is_in_service)
            continue;
        char *reason = describe_idle_holder(device);
        if (reason)
            return reason;
        any_in_service = true;
        any_reachable |= device->unused_streak < UNREACHABLE_STREAK;
    }
    if (!any_in_service)
        return format_string("no device of that key is in service; %s is %s", pool->devices->name,
                             device_state_get_name(device_get_state(pool->devices)));
    return any_reachable
               ? nullptr
               : format_string("every device of that key that is in service is unreachable: "
                               "clients were granted them, but never connected");
}

/* Returns nullptr if the request at that heap index has been logged, or is too recent. */
static struct peer_request *get_unlogged_request(const struct queue *queue, size_t index)
{
    struct peer_request *request =
        CONTAINER_OF(queue->requests[index], struct peer_request, request);
    bool is_overdue = get_monotonic_seconds() - request->arrival_time >= WAIT_THRESHOLD_SECONDS;
    return is_overdue && !request->is_wait_logged ? request : nullptr;
}

/* Logs one line for all of the queue's overdue requests. Returns whether it did. */
static bool log_queue_reason(const struct registry *registry, const struct queue *queue)
{
    const struct peer_request *first = nullptr;
    for (size_t i = 0; i < queue->pending_count && !first; i++)
        first = get_unlogged_request(queue, i);
    AUTO_FREE char *reason = first ? describe_wait_reason(registry, queue->key) : nullptr;
    if (!reason)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < queue->pending_count; i++) {
        struct peer_request *request = get_unlogged_request(queue, i);
        if (request) {
            request->is_wait_logged = true;
            count++;
        }
    }
    AUTO_FREE char *others = format_string(", and %zu more", count - 1);
    log_warning("a request for key %s is waiting (from %s%s%s%s): %s", queue->key,
                address_format(&first->peer->address).text, first->user ? ", " : "",
                first->user ? first->user : "", count > 1 ? others : "", reason);
    return true;
}

void log_wait_reasons(const struct tracker *tracker)
{
    if (tracker->queues.pending_count == 0)
        return;
    size_t line_count = 0;
    for (const struct queue *queue = tracker->queues.queues; queue && line_count < LINES_PER_SECOND;
         queue = queue->hh.next)
        line_count += log_queue_reason(&tracker->registry, queue);
}
