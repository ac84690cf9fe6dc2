/* Looks for missing files, ports that do not suffice, and servers that clients cannot reach. */
#include "supervisor/check.h"

#include "base/error.h"
#include "board/host/runtime_bundle.h"
#include "config/board.h"
#include "net/bind.h"
#include "runtime/installed/locate.h"

#include <utlist.h>

static int check_server(const struct settings *settings)
{
    if (has_board(settings))
        return runtime_bundle_check(settings);
    AUTO_INSTALLATIONS found = {};
    if (!runtime_is_automatic(settings->runtime) && runtime_locate(settings->runtime, &found) < 0)
        return -1;
    AUTO_STRINGS libraries = split_string(settings->load_library, ":");
    for (size_t i = 0; i < libraries.count; i++) {
        const char *path = libraries.items[i];
        if (strchr(path, '/') && access(path, R_OK) < 0) /* a bare name is the linker's to find */
            return fail("load-library: %s: %m", path);
    }
    return 0;
}

/* Assigns ports as the supervisor would on a machine where all are free. */
static int choose_port(const struct plan *plan, const struct child_spec *spec, int *assigned_ports)
{
    const struct settings *settings = &spec->settings;
    bool is_flexible = spec->role != ROLE_TRACKER && !spec_has_fixed_port(spec);
    AUTO_FREE struct ports *taken = NEW(struct ports);
    const struct child_spec *other, *conflicting = nullptr;
    size_t index = 0, own_index = 0;
    DL_FOREACH (plan->children, other) {
        int port = assigned_ports[index]                       ? assigned_ports[index]
                   : is_flexible && spec_has_fixed_port(other) ? (int)other->settings.port
                                                               : 0;
        own_index = other == spec ? index : own_index;
        index++;
        if (other == spec || !port || !specs_share_ports(spec, other))
            continue;
        ports_add(taken, port);
        conflicting = port == settings->port ? other : conflicting;
    }
    for (int port = (int)settings->port; port < settings->port_end && !assigned_ports[own_index];
         port++)
        assigned_ports[own_index] = ports_contain(taken, port) ? 0 : port;
    if (assigned_ports[own_index])
        return 0;
    if (conflicting && spec_has_fixed_port(spec))
        return fail("%s would listen on port %lld too", conflicting->name, settings->port);
    return fail("other children take every port from %lld to %lld", settings->port,
                settings->port_end - 1);
}

int check_plan(const struct plan *plan)
{
    const struct child_spec *spec;
    size_t count;
    DL_COUNT(plan->children, spec, count);
    AUTO_FREE int *ports = check_allocation(calloc(count + 1, sizeof(int)));
    DL_FOREACH (plan->children, spec)
        if ((spec->role == ROLE_SERVER && check_server(&spec->settings) < 0) ||
            (spec_listens(spec) && spec->settings.port > 0 && choose_port(plan, spec, ports) < 0))
            return fail("%s: %s", spec->name, get_error_message());
    return 0;
}

static bool is_open_to_network(const struct child_spec *spec)
{
    if (!*spec->settings.host.host)
        return false;
    struct addresses found = resolve_endpoint(&spec->settings.host, false);
    return found.count > 0 && !address_is_loopback(&found.items[0]);
}

int check_reachability(const struct plan *plan)
{
    const struct child_spec *tracker = plan->children, *spec;
    if (!tracker || tracker->role != ROLE_TRACKER)
        return 0;
    DL_FOREACH (plan->children, spec)
        if (spec->joins_own_tracker && !*spec->settings.host.host &&
            !*spec->settings.custom_addr.host)
            break;
    if (!spec || !is_open_to_network(tracker))
        return 0;
    return fail("the tracker listens on %s, but %s only on loopback, where clients of other hosts "
                "cannot reach it; give it `host = %s` too, or `host = " LOOPBACK
                "` if that is meant",
                spec_get_host(tracker), spec->name, spec_get_host(tracker));
}
