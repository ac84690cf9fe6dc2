/* Runs the steps that make a plan. */
#include "config/plan.h"

#include "base/error.h"
#include "config/children.h"
#include "config/cpu_allocation.h"
#include "config/implied_sections.h"
#include "config/setting_usage.h"

int plan_make(const struct plan_request *request, struct plan *plan)
{
    const char *path = raw_settings_get(request->flags, "config");
    AUTO_CONFIG_FILE file = {};
    if (path && config_read(path, &file) < 0)
        return -1;
    AUTO_RAW_SETTINGS stack = {};
    raw_settings_overlay(&stack, &file.stack, ANY_SCOPE);
    raw_settings_overlay(&stack, request->flags, ANY_SCOPE);
    settings_load(&plan->settings, &stack);

    struct plan_builder builder = {request, &file, plan};
    if (request->is_single_role)
        require_section(&builder, request->role);
    else
        add_implied_sections(&builder);
    if (raw_settings_has_value(&stack, "web"))
        require_section(&builder, ROLE_WEB);
    for (enum role_id role = 0; role < ROLE_COUNT; role++)
        for (const struct section *section = file.sections; section; section = section->next)
            if (section->role == role && add_section(&builder, section) < 0)
                return section->location ? fail("%s: %s", section->location, get_error_message())
                                         : -1;
    if (request->command)
        add_commands(&builder);
    if (check_inherited_settings(&builder) < 0 || check_distinct_children(&builder) < 0)
        return -1;
    return allocate_cpus(plan->children);
}

const struct child_spec *plan_get_first_server(const struct plan *plan)
{
    const struct child_spec *spec = plan->children;
    while (spec && !is_server_role(spec->role))
        spec = spec->next;
    return spec;
}

void plan_clear(struct plan *plan)
{
    struct child_spec *spec, *next;
    DL_FOREACH_SAFE (plan->children, spec, next)
        spec_free(spec);
    settings_clear(&plan->settings);
    strings_clear(&plan->warnings);
    *plan = (struct plan){};
}
