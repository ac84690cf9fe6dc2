/* Records each section's use of each setting, and reports the unused ones. */
#include "config/setting_usage.h"

#include "base/error.h"
#include "config/applicability.h"

/* The scopes of settings that apply to a stack whichever children it has. */
constexpr unsigned STACK_SCOPES =
    FOR_SUPERVISOR | FOR_SERVICE | FOR_COMPOSING | FOR_READING | FOR_RUN;

int remove_ignored_settings(struct plan_builder *builder, const struct section *section,
                            struct raw_settings *raw)
{
    AUTO_SETTINGS settings;
    settings_load(&settings, raw);
    struct child_context context = {.role = section->role,
                                    .has_tracker = *settings.tracker.host ||
                                                   find_section(builder, ROLE_TRACKER),
                                    .has_own_port = raw_settings_has_value(&section->raw, "port"),
                                    .is_single_role = builder->request->is_single_role};
    for (const struct setting *setting = setting_table; setting->name; setting++) {
        struct setting_usage *usage = &builder->usage[setting - setting_table];
        if (!(setting->scope & role_kinds[section->role].scope))
            continue;
        const char *reason = setting_is_requested(setting, &settings)
                                 ? explain_ignored_setting(setting, &settings, &context)
                                 : nullptr;
        if (!reason) {
            usage->applies_to_section = true;
            usage->applies_to_child |= count_children(section, &settings) > 0;
            continue;
        }
        /* An `allow` that covers the other children would leave this one open without notice. */
        if (raw_settings_get(&section->raw, setting->name) ||
            (settings.command && string_equal(setting->name, "allow")))
            return fail("%s has no effect: %s", setting->name, reason);
        usage->ignore_reason = reason;
        raw_settings_set(raw, setting->name, nullptr);
    }
    return 0;
}

static const char *explain_unused_setting(const struct plan_builder *builder,
                                          const struct setting *setting, bool is_flag)
{
    const struct plan_request *request = builder->request;
    const struct setting_usage *usage = &builder->usage[setting - setting_table];
    /* With a file, a reload may add a command server. */
    if (string_equal(setting->name, "grace") && !request->command &&
        !builder->plan->settings.config)
        return "the stack runs neither a program nor a `command` server";
    /* up and run pass `key` and `tracker` to their clients, and `slots` may be 0. */
    bool is_web_only = setting->scope & FOR_WEB && !(setting->scope & FOR_SERVER);
    if ((setting->scope & STACK_SCOPES && !is_web_only) || string_equal(setting->name, "slots") ||
        (setting->scope & FOR_DOCTOR && !request->is_single_role))
        return nullptr;
    if (is_flag ? usage->applies_to_child : usage->applies_to_section)
        return nullptr;
    return usage->ignore_reason ? usage->ignore_reason : explain_missing_role(setting);
}

int check_inherited_settings(const struct plan_builder *builder)
{
    const struct settings *stack = &builder->plan->settings;
    AUTO_STRINGS tvm_flags = split_string(builder->request->tvm_flags, " ");
    for (const struct setting *setting = setting_table; setting->name; setting++) {
        bool is_flag = raw_settings_get(builder->request->flags, setting->name);
        const char *reason = setting_is_requested(setting, stack)
                                 ? explain_unused_setting(builder, setting, is_flag)
                                 : nullptr;
        if (!reason)
            continue;
        if (!is_flag)
            return fail("%s: %s in [stack] has no effect: %s", stack->config, setting->name,
                        reason);
        set_error("--%s has no effect: %s", setting->name, reason);
        if (!strings_contain(&tvm_flags, setting->name))
            return -1;
        strings_add(&builder->plan->warnings, get_error_message());
    }
    return 0;
}
