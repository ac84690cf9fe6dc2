/* Stores, merges and parses the texts of settings. */
#include "config/raw_settings.h"

#include "base/util.h"

#include <assert.h>

int raw_settings_set_checked(const struct setting *setting, const char *text,
                             struct raw_settings *raw)
{
    if (setting_check(setting->name, text) < 0)
        return -1;
    raw_settings_set(raw, setting->name, text);
    return 0;
}

static size_t get_setting_index(const char *name)
{
    const struct setting *setting = setting_find(name, strlen(name));
    assert(setting);
    return (size_t)(setting - setting_table);
}

const char *raw_settings_get(const struct raw_settings *raw, const char *name)
{
    return raw->texts[get_setting_index(name)];
}

bool raw_settings_has_value(const struct raw_settings *raw, const char *name)
{
    const char *text = raw_settings_get(raw, name);
    return text && *text;
}

void raw_settings_set(struct raw_settings *raw, const char *name, const char *text)
{
    char **entry = &raw->texts[get_setting_index(name)];
    AUTO_FREE char *previous = *entry;
    *entry = text ? copy_string(text) : nullptr;
}

void raw_settings_overlay(struct raw_settings *raw, const struct raw_settings *layer,
                          unsigned scope)
{
    for (size_t i = 0; setting_table[i].name; i++) {
        const struct setting *setting = &setting_table[i];
        if (!layer->texts[i] || !(setting->scope & scope))
            continue;
        AUTO_FREE char *lower = raw->texts[i];
        raw->texts[i] = setting->accumulates && lower && *lower && *layer->texts[i]
                            ? format_string("%s%s%s", lower, setting->separator, layer->texts[i])
                            : copy_string(layer->texts[i]);
    }
}

bool raw_settings_equal(const struct raw_settings *a, const struct raw_settings *b)
{
    for (size_t i = 0; i < SETTINGS_MAX; i++)
        if (a->texts[i] && b->texts[i] ? !string_equal(a->texts[i], b->texts[i])
                                       : a->texts[i] != b->texts[i])
            return false;
    return true;
}

void raw_settings_clear(struct raw_settings *raw)
{
    for (size_t i = 0; i < SETTINGS_MAX; i++)
        free(raw->texts[i]);
    *raw = (struct raw_settings){};
}

void settings_load(struct settings *settings, const struct raw_settings *raw)
{
    *settings = (struct settings){};
    raw_settings_overlay(&settings->raw, raw, ANY_SCOPE);
    for (const struct setting *setting = setting_table; setting->name; setting++) {
        const char *texts[] = {setting->default_text, settings->raw.texts[setting - setting_table]};
        for (size_t i = 0; i < COUNT(texts); i++)
            if (texts[i] && (*texts[i] || !setting->default_text))
                setting->parse(setting, texts[i], (char *)settings + setting->offset);
    }
}

void settings_replace(struct settings *settings, const char *name, const char *text)
{
    AUTO_RAW_SETTINGS raw = settings->raw;
    raw_settings_set(&raw, name, text);
    settings_load(settings, &raw);
}

void settings_clear(struct settings *settings)
{
    raw_settings_clear(&settings->raw);
}
