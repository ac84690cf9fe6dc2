/* Encodes and decodes raw settings. */
#include "protocol/raw_settings.h"

#include "base/text.h"

json_t *raw_settings_encode(const struct raw_settings *raw)
{
    json_t *texts = json_object();
    for (size_t i = 0; setting_table[i].name; i++)
        if (raw->texts[i])
            json_object_set_new(texts, setting_table[i].name, json_from_string(raw->texts[i]));
    return texts;
}

void raw_settings_decode(const json_t *texts, struct raw_settings *raw)
{
    for (const struct setting *setting = setting_table; setting->name; setting++)
        raw_settings_set(raw, setting->name,
                         json_string_value(json_object_get(texts, setting->name)));
}
