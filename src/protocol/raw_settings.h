/* Raw settings as a JSON object of strings, for children and agents. */
#pragma once

#include "config/raw_settings.h"

#include <jansson.h>

json_t *raw_settings_encode(const struct raw_settings *raw);
void raw_settings_decode(const json_t *texts, struct raw_settings *raw);
