/* A list that owns its strings. A zero-initialised list is empty. */
#pragma once

#include "base/util.h"

struct strings {
    char **items; /* unless the list is empty, nullptr follows the last, as in argv */
    size_t count;
};

void strings_add(struct strings *list, const char *text);
void strings_extend(struct strings *list, const struct strings *other);
void strings_clear(struct strings *list);
bool strings_contain(const struct strings *list, const char *text);

#define AUTO_STRINGS __attribute__((cleanup(strings_clear))) struct strings

/* Splits at any separator, into the parts that are not empty. nullptr has none. */
struct strings split_string(const char *text, const char *separators);
/* Returns a new string. */
char *join_strings(const struct strings *list, const char *separator);

/* For a list of NAME=VALUE. Setting a variable replaces its previous value. */
PRINTF(2) void strings_set_variable(struct strings *variables, const char *pattern, ...);
const char *strings_get_variable(const struct strings *variables, const char *name);
