/* Binds ports, and keeps any two children from getting the same one. */
#include "supervisor/listeners.h"

#include "base/error.h"

#include <fcntl.h>
#include <stdio.h>
#include <utlist.h>

bool has_same_listen_address(const struct child_spec *a, const struct child_spec *b)
{
    return string_equal(a->settings.host.host, b->settings.host.host) &&
           a->settings.port == b->settings.port && a->settings.port_end == b->settings.port_end;
}

bool binds_own_port(const struct child_spec *spec)
{
    return spec->role == ROLE_SERVER && *spec->settings.tracker.host && !*spec->settings.host.host;
}

struct ports *get_reserved_ports(const struct child *child)
{
    struct ports *reserved = NEW(struct ports);
    if (spec_has_fixed_port(child->spec) || child->spec->role == ROLE_TRACKER)
        return reserved;
    const struct child *other;
    DL_FOREACH (child->stack->children, other) {
        if (other == child || !specs_share_ports(other->spec, child->spec))
            continue;
        if (other->port)
            ports_add(reserved, other->port);
        else if (spec_has_fixed_port(other->spec))
            ports_add(reserved, (int)other->spec->settings.port);
    }
    return reserved;
}

int listeners_bind(struct child *child, int listener)
{
    const struct child_spec *spec = child->spec;
    const struct settings *settings = &spec->settings;
    if (settings->through_proxy) { /* clients find it at its proxy */
        snprintf(child->host.text, sizeof child->host.text, "%s", spec_get_host(spec));
        child->port = (int)settings->port;
    }
    if (!spec_listens(spec) || binds_own_port(spec))
        return 0;
    AUTO_FREE struct ports *reserved = get_reserved_ports(child);
    if (listener < 0 && (listener = listen_on(spec_get_host(spec), (int)settings->port,
                                              (int)settings->port_end, reserved)) < 0)
        return fail("%s: %s", spec->name, get_error_message());
    union address bound = get_local_address(listener);
    child->listener = listener;
    child->host = address_get_reachable_host(&bound);
    child->port = address_get_port(&bound);
    return 0;
}

bool listeners_inherit(struct child *child, const struct child *old)
{
    const struct child_spec *spec = child->spec;
    if (!has_same_listen_address(old->spec, spec) || !spec_listens(spec) || binds_own_port(spec))
        return false;
    /* A command server binds its port itself, and so will its successor. */
    bool are_command_servers =
        old->spec->role == ROLE_COMMAND_SERVER && spec->role == ROLE_COMMAND_SERVER;
    if (!are_command_servers && (child->listener = fcntl(old->listener, F_DUPFD_CLOEXEC, 0)) < 0)
        return false;
    child->host = old->host;
    child->port = old->port;
    return true;
}
