/* Expands a section into its children, and gives each a name and a port range. */
#include "config/children.h"

#include "base/error.h"
#include "config/board.h"
#include "config/layers.h"
#include "config/setting_usage.h"

enum { STACK_PORT = 9190, STACK_PORT_END = 12345 };

static void set_number(struct raw_settings *raw, const char *name, long long number)
{
    AUTO_FREE char *text = format_string("%lld", number);
    raw_settings_set(raw, name, text);
}

/* `index` counts the listeners before this one that have the same port range. */
static int choose_port_range(const struct plan_builder *builder, const struct section *section,
                             const struct settings *settings, int index, struct raw_settings *raw)
{
    const struct plan_request *request = builder->request;
    const struct role_kind *single = request->is_single_role ? &role_kinds[request->role] : nullptr;
    bool has_own_port = raw_settings_has_value(&section->raw, "port");
    bool shares_with_tracker =
        section->role != ROLE_TRACKER && find_section(builder, ROLE_TRACKER) && !has_own_port;
    long long port = raw_settings_has_value(&settings->raw, "port") ? settings->port
                     : single                                       ? single->port
                     : section->role == ROLE_VARS && !settings->port_end
                         ? role_kinds[ROLE_VARS].port
                         : STACK_PORT;
    long long end = settings->port_end ? MIN(settings->port_end, UINT16_MAX + 1)
                    : single           ? single->port_end
                                       : STACK_PORT_END;
    if (port >= end && settings->port_end)
        return fail("port-end %lld must be above port %lld", end, port);
    /* Where the default range is too short, each further listener takes the next port. */
    if (port > 0 && port + index >= end && !settings->port_end && !settings->through_proxy)
        port = shares_with_tracker ? 0 : port + index;
    if (port > UINT16_MAX)
        return fail("%d listeners do not fit between port %lld and 65535", index + 1, port - index);
    /* Bookmarks and Prometheus hold the web page's port, so no other port is tried. */
    if (section->role == ROLE_WEB &&
        (raw_settings_has_value(&builder->plan->settings.raw, "web") || has_own_port)) {
        port = settings->port;
        end = settings->port_end;
    }
    /* A command server binds its port late, when another stack could have taken the lowest. */
    if (settings->command && !has_own_port)
        port = 0;
    set_number(raw, "port", port);
    set_number(raw, "port-end", MAX(end, port + 1));
    return 0;
}

/* Takes ownership of `name`. */
static struct child_spec *add_child(struct plan_builder *builder, enum role_id role, char *name,
                                    const char *group, const struct raw_settings *raw)
{
    struct child_spec *spec = NEW(struct child_spec);
    *spec = (struct child_spec){name, copy_string(group), role};
    settings_load(&spec->settings, raw);
    spec->joins_own_tracker = (is_server_role(role) || role == ROLE_PROXY) &&
                              !*spec->settings.tracker.host && !spec->settings.through_proxy &&
                              find_section(builder, ROLE_TRACKER);
    DL_APPEND(builder->plan->children, spec);
    return spec;
}

static int check_server(const struct settings *settings, const char *key, bool has_tracker)
{
    if (!*key && (has_tracker || settings->through_proxy))
        return fail("a server needs a key to register under; give one with --key");
    if (settings->through_proxy && settings->command)
        return fail("through-proxy cannot be combined with command");
    if (settings->stop_command && !settings->command)
        return fail("stop-command needs a command");
    if (settings->keep_all && !settings->keep)
        return fail("keep-all needs keep, which names the directory");
    if (settings->custom_addr.port && settings->slots > 1)
        return fail("custom-addr has one port, but there are %lld slots", settings->slots);
    return check_board(settings);
}

/* Takes ownership of `text`. */
static char *replace_all(char *text, const char *pattern, const char *replacement)
{
    for (size_t offset = 0; strstr(text + offset, pattern); offset += strlen(replacement)) {
        AUTO_FREE char *previous = text;
        offset = (size_t)(strstr(previous + offset, pattern) - previous);
        text = format_string("%.*s%s%s", (int)offset, previous, replacement,
                             previous + offset + strlen(pattern));
    }
    return text;
}

static void set_slot_environment(struct raw_settings *raw, const char *assignments, int slot)
{
    AUTO_FREE char *number = format_string("%d", slot);
    AUTO_FREE char *expanded = replace_all(copy_string(assignments), "{slot}", number);
    raw_settings_set(raw, "env", expanded);
}

/* `--runtime auto` first searches the environment of run's program. */
static void set_runtime_search_origin(struct raw_settings *raw, const char *runtime,
                                      const char *program)
{
    AUTO_STRINGS choices = split_string(runtime, "\n");
    for (size_t i = 0; i < choices.count; i++)
        if (strcasecmp(choices.items[i], "auto") == 0 && !strchr(program, '\n')) {
            free(choices.items[i]);
            choices.items[i] = format_string("auto:%s", program);
        }
    AUTO_FREE char *lines = join_strings(&choices, "\n");
    raw_settings_set(raw, "runtime", lines);
}

/* Sets what all slots of a server section have in common. */
static int prepare_server(const struct plan_builder *builder, const struct section *section,
                          const struct settings *settings, struct raw_settings *raw)
{
    const struct plan_request *request = builder->request;
    const char *key = settings->key             ? settings->key
                      : section->location       ? section->name
                      : request->is_single_role ? ""
                                                : "key";
    raw_settings_set(raw, "key", key);
    raw_settings_set(raw, "slots",
                     nullptr); /* so that the number of slots is no part of a slot's spec */
    if (request->command && !has_board(settings) && !settings->command)
        set_runtime_search_origin(raw, settings->runtime, request->command->items[0]);
    return check_server(settings, key,
                        *settings->tracker.host || find_section(builder, ROLE_TRACKER));
}

static enum cpu_source get_cpu_source(const struct plan_builder *builder,
                                      const struct section *section,
                                      const struct settings *settings)
{
    if (!settings->cpus)
        return CPUS_BY_DEFAULT;
    if (strcasecmp(settings->cpus, SHARED_CPUS) == 0)
        return CPUS_SHARED;
    return raw_settings_get(&section->raw, "cpus") &&
                   !raw_settings_get(builder->request->flags, "cpus")
               ? CPUS_FROM_SECTION
               : CPUS_FROM_STACK;
}

static void add_gateway(struct plan_builder *builder, const struct settings *proxy,
                        struct raw_settings *raw)
{
    const struct role_kind *kind = &role_kinds[ROLE_GATEWAY];
    if (raw_settings_has_value(raw, "web-port") && proxy->web_port == 0)
        return;
    set_number(raw, "port", proxy->web_port ? proxy->web_port : kind->port);
    set_number(raw, "port-end", proxy->web_port ? proxy->web_port + 1 : kind->port_end);
    add_child(builder, ROLE_GATEWAY, copy_string(kind->name), kind->name, raw);
}

void add_commands(struct plan_builder *builder)
{
    AUTO_RAW_SETTINGS raw = {};
    raw_settings_overlay(&raw, &builder->plan->settings.raw, FOR_SUPERVISOR);
    long long rank_count = builder->plan->settings.ranks;
    for (int rank = 0; rank < MAX(rank_count, 1); rank++)
        add_child(builder, ROLE_COMMAND,
                  rank_count ? format_string("rank %d", rank) : copy_string("the command"), "",
                  &raw)
            ->rank = rank;
}

int add_section(struct plan_builder *builder, const struct section *section)
{
    AUTO_RAW_SETTINGS raw = merge_layers(builder, section);
    if (remove_ignored_settings(builder, section, &raw) < 0)
        return -1;
    AUTO_SETTINGS settings;
    settings_load(&settings, &raw);
    bool is_server = section->role == ROLE_SERVER;
    if (is_server && prepare_server(builder, section, &settings, &raw) < 0)
        return -1;
    bool has_own_range =
        raw_settings_has_value(&section->raw, "port") || settings.command || settings.through_proxy;
    for (int index = 0; index < count_children(section, &settings); index++) {
        if (choose_port_range(builder, section, &settings,
                              has_own_range ? index : builder->shared_port_count++, &raw) < 0)
            return -1;
        if (settings.env)
            set_slot_environment(&raw, settings.env, index);
        char *name = role_kinds[section->role].has_section_name
                         ? format_string("%s.%d", section->name, index)
                         : copy_string(section->name);
        add_child(builder, settings.command ? ROLE_COMMAND_SERVER : section->role, name,
                  section->name, &raw)
            ->cpu_source = get_cpu_source(builder, section, &settings);
    }
    if (section->role == ROLE_PROXY)
        add_gateway(builder, &settings, &raw);
    return 0;
}

int check_distinct_children(const struct plan_builder *builder)
{
    for (const struct section *one = builder->file->sections; one; one = one->next)
        for (const struct section *other = one->next; other; other = other->next)
            if (one->location && string_equal(one->name, other->name) &&
                role_kinds[other->role].has_section_name)
                return fail("%s: [%s %s] has the name that the %s of the flags would get; choose "
                            "another",
                            one->location, role_kinds[one->role].name, one->name,
                            other->role == ROLE_VARS ? "shards" : "servers");
    for (const struct child_spec *one = builder->plan->children; one; one = one->next) {
        const struct endpoint *address = &one->settings.custom_addr;
        for (const struct child_spec *other = one->next; other && address->port;
             other = other->next)
            if (other->role != ROLE_GATEWAY && one->role != ROLE_GATEWAY &&
                address->port == other->settings.custom_addr.port &&
                string_equal(address->host, other->settings.custom_addr.host))
                return fail("%s and %s have the same host and port in custom-addr", one->name,
                            other->name);
    }
    return 0;
}
