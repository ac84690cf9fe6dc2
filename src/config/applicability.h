/* Detects settings that would have no effect, so that they are refused and never ignored. */
#pragma once

#include "config/raw_settings.h"
#include "config/roles.h"

/* False if the setting is unset or asks for nothing: an empty text, a false switch, or port 0. */
bool setting_is_requested(const struct setting *setting, const struct settings *settings);

/* The facts about a child's stack that decide which of its settings apply. */
struct child_context {
    enum role_id role;
    bool has_tracker;    /* the stack starts one, or the settings name one */
    bool has_own_port;   /* `port` is set in the child's own section */
    bool is_single_role; /* started by `server`, `proxy` and so on, which print no tracker */
};

/* Returns why a child with these settings would ignore one of them, or nullptr if it applies. */
const char *explain_ignored_setting(const struct setting *setting, const struct settings *settings,
                                    const struct child_context *context);

/* Returns which role a stack lacks if none of its children takes the setting. */
const char *explain_missing_role(const struct setting *setting);
