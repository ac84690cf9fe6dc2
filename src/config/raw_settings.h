/* Layers of unparsed settings, and their conversion to values. */
#pragma once

#include "config/setting_table.h"

/* A `name` that is not in the table is a programming error, and aborts. */

/* Returns nullptr if it is not set. An empty text overrides a lower layer with "unset". */
const char *raw_settings_get(const struct raw_settings *raw, const char *name);
bool raw_settings_has_value(const struct raw_settings *raw, const char *name);
/* A nullptr `text` removes the setting. */
void raw_settings_set(struct raw_settings *raw, const char *name, const char *text);
/* Fails if `text` is not a valid value. */
int raw_settings_set_checked(const struct setting *setting, const char *text,
                             struct raw_settings *raw);
/* Overrides `raw` with the settings of `layer` that are in `scope`. */
void raw_settings_overlay(struct raw_settings *raw, const struct raw_settings *layer,
                          unsigned scope);
bool raw_settings_equal(const struct raw_settings *a, const struct raw_settings *b);
void raw_settings_clear(struct raw_settings *raw);

#define AUTO_RAW_SETTINGS __attribute__((cleanup(raw_settings_clear))) struct raw_settings

/* Sets every field, from a copy of `raw` or from the defaults. */
void settings_load(struct settings *settings, const struct raw_settings *raw);
/* Changes one setting; nullptr unsets it. Earlier pointers into `settings` become invalid. */
void settings_replace(struct settings *settings, const char *name, const char *text);
void settings_clear(struct settings *settings);

#define AUTO_SETTINGS __attribute__((cleanup(settings_clear))) struct settings
