/* Merges [stack], the section and the flags, in that order. */
#include "config/layers.h"

/* via, ssh and adb count as one setting. */
static void overlay_layer(struct raw_settings *raw, const struct raw_settings *layer,
                          unsigned scope)
{
    static const char *const transports[] = {"via", "ssh", "adb"};
    bool names_board = false;
    for (size_t i = 0; i < COUNT(transports); i++)
        names_board |= raw_settings_has_value(layer, transports[i]);
    for (size_t i = 0; i < COUNT(transports) && names_board; i++)
        raw_settings_set(raw, transports[i], nullptr);
    raw_settings_overlay(raw, layer, scope);
}

struct raw_settings merge_layers(const struct plan_builder *builder, const struct section *section)
{
    const struct raw_settings *own = &section->raw, *stack = &builder->plan->settings.raw;
    unsigned scope = role_kinds[section->role].scope;
    struct raw_settings merged = {};
    AUTO_RAW_SETTINGS flags = {};
    raw_settings_overlay(&flags, builder->request->flags, ANY_SCOPE);
    raw_settings_overlay(&merged, &builder->file->stack, scope);
    if (raw_settings_get(own, "port"))
        raw_settings_set(&merged, "port-end", nullptr);
    /* Ports on the command line are the tracker's; they do not move a section that has its own. */
    if (section->role != ROLE_TRACKER && find_section(builder, ROLE_TRACKER) &&
        raw_settings_get(own, "port")) {
        raw_settings_set(&flags, "port", nullptr);
        raw_settings_set(&flags, "port-end", nullptr);
    }
    overlay_layer(&merged, own, scope);
    if (raw_settings_has_value(&flags, "port") && builder->plan->settings.port == 0)
        raw_settings_set(&merged, "port-end", nullptr);
    overlay_layer(&merged, &flags, scope);
    if (section->role == ROLE_WEB && raw_settings_has_value(stack, "web") &&
        (!raw_settings_get(own, "port") || raw_settings_has_value(&flags, "web"))) {
        raw_settings_set(&merged, "port", raw_settings_get(stack, "web"));
        raw_settings_set(&merged, "port-end", nullptr);
    }
    if (section->role == ROLE_VARS && raw_settings_has_value(stack, "vars") &&
        (!raw_settings_get(own, "shards") || raw_settings_has_value(&flags, "vars")))
        raw_settings_set(&merged, "shards", raw_settings_get(stack, "vars"));
    return merged;
}
