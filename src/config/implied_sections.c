/* Decides whether a stack needs a server, and a tracker of its own. */
#include "config/implied_sections.h"

#include "config/applicability.h"
#include "config/layers.h"

void require_section(struct plan_builder *builder, enum role_id role)
{
    if (!find_section(builder, role))
        config_add_section(builder->file, role, role_kinds[role].name);
}

static bool needs_tracker(const struct plan_builder *builder, const struct section *section)
{
    AUTO_RAW_SETTINGS raw = merge_layers(builder, section);
    AUTO_SETTINGS settings;
    settings_load(&settings, &raw);
    return section->role == ROLE_SERVER && !*settings.tracker.host && !settings.through_proxy;
}

/*
 * Whether `raw` requests a setting that only this role has. `key` and `tracker` do not count: they
 * also tell clients which devices to use.
 */
static bool requests_role(const struct raw_settings *raw, enum scope role_scope)
{
    AUTO_SETTINGS settings;
    settings_load(&settings, raw);
    for (const struct setting *setting = setting_table; setting->name; setting++)
        if (setting->scope & role_scope && !(setting->scope & (FOR_WEB | FOR_DOCTOR)) &&
            setting_is_requested(setting, &settings))
            return true;
    return false;
}

static bool needs_server(const struct plan_builder *builder)
{
    const struct plan_request *request = builder->request;
    const struct settings *stack = &builder->plan->settings;
    const struct section *first = builder->file->sections;
    bool has_no_role = !first || (first->role == ROLE_WEB && !first->next);
    if (raw_settings_has_value(&stack->raw, "slots") || requests_role(request->flags, FOR_SERVER))
        return true;
    if (has_no_role)
        return !request->inherited_tracker || *stack->tracker.host ||
               requests_role(&stack->raw, FOR_SERVER);
    /* With a tracker elsewhere, --key selects devices there. */
    return raw_settings_has_value(request->flags, "key") && !request->inherited_tracker &&
           !*stack->tracker.host;
}

/*
 * Servers that have only the default key never join the inherited tracker, where any other stack's
 * servers could have that key too.
 */
static bool can_use_inherited_tracker(const struct plan_builder *builder)
{
    const struct settings *stack = &builder->plan->settings;
    const struct section *server = find_section(builder, ROLE_SERVER);
    if (!builder->request->inherited_tracker || *stack->tracker.host ||
        find_section(builder, ROLE_TRACKER))
        return false;
    if (!server || (!server->location && stack->slots == 0))
        return true;
    return (server->location || stack->key) && !requests_role(&stack->raw, FOR_TRACKER);
}

void add_implied_sections(struct plan_builder *builder)
{
    struct plan *plan = builder->plan;
    if (raw_settings_has_value(&plan->settings.raw, "vars"))
        require_section(builder, ROLE_VARS);
    if (needs_server(builder))
        require_section(builder, ROLE_SERVER);
    plan->uses_inherited_tracker = can_use_inherited_tracker(builder);
    if (plan->uses_inherited_tracker) {
        raw_settings_set(&builder->file->stack, "tracker", builder->request->inherited_tracker);
        settings_replace(&plan->settings, "tracker", builder->request->inherited_tracker);
    }
    const struct section *section;
    LL_FOREACH (builder->file->sections, section)
        if (needs_tracker(builder, section))
            require_section(builder, ROLE_TRACKER);
}
