/* Strict conversions between text and values. */
#pragma once

#include "base/util.h"

#include <jansson.h>

int parse_integer(const char *text, long long low, long long high, long long *value);
/* A finite number of seconds that is not negative. */
int parse_seconds(const char *text, double *value);

/* A copy that is valid UTF-8 and has no control characters: other bytes are written as \xNN. */
char *escape_text(const char *text);
/* The same, for at most the first `size` bytes. */
char *escape_prefix(const char *text, size_t size);

/* The same for each line that is not empty, prefixed with `indentation`. */
char *escape_lines(const char *text, const char *indentation);

static inline bool is_utf8_continuation(char byte)
{
    return (byte & 0xc0) == 0x80;
}

/* A JSON string of any bytes but NUL: paths and arguments need not be UTF-8. */
static inline json_t *json_from_string(const char *text)
{
    return text ? json_string_nocheck(text) : json_null();
}

/* Seconds, to the millisecond. */
json_t *json_from_seconds(double seconds);
