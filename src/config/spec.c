/* Compares child specs, and the addresses that they listen on. */
#include "config/spec.h"

void spec_free(struct child_spec *spec)
{
    settings_clear(&spec->settings);
    free(spec->name);
    free(spec->group);
    free(spec);
}

bool spec_equal(const struct child_spec *a, const struct child_spec *b)
{
    return string_equal(a->name, b->name) && a->role == b->role &&
           a->joins_own_tracker == b->joins_own_tracker &&
           raw_settings_equal(&a->settings.raw, &b->settings.raw);
}

const struct child_spec *spec_find(const struct child_spec *list, const char *name)
{
    while (list && !string_equal(list->name, name))
        list = list->next;
    return list;
}

bool spec_listens(const struct child_spec *spec)
{
    return spec->role != ROLE_COMMAND && !spec->settings.through_proxy;
}

const char *spec_get_host(const struct child_spec *spec)
{
    return *spec->settings.host.host ? spec->settings.host.host : LOOPBACK;
}

bool spec_has_fixed_port(const struct child_spec *spec)
{
    const struct settings *settings = &spec->settings;
    return spec_listens(spec) && settings->port > 0 && settings->port_end == settings->port + 1;
}

static bool is_wildcard(const char *host)
{
    return string_equal(host, "0.0.0.0") || string_equal(host, "::");
}

bool specs_share_ports(const struct child_spec *a, const struct child_spec *b)
{
    const char *one = spec_get_host(a), *other = spec_get_host(b);
    return spec_listens(a) && spec_listens(b) &&
           (string_equal(one, other) || is_wildcard(one) || is_wildcard(other));
}
