/* Parses and prints numbers, sizes and other values. */
#include "base/text.h"

#include "base/error.h"
#include "base/strings.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <wchar.h>

int parse_integer(const char *text, long long low, long long high, long long *value)
{
    char *end;
    errno = 0;
    long long parsed = strtoll(text, &end, 10);
    if (errno || end == text || *end || parsed < low || parsed > high)
        return fail("'%s' is not an integer from %lld to %lld", text, low, high);
    *value = parsed;
    return 0;
}

int parse_seconds(const char *text, double *value)
{
    char *end;
    double parsed = strtod(text, &end);
    if (end == text || *end || !(parsed >= 0 && parsed <= 1e15))
        return fail("'%s' is not a number of seconds", text);
    *value = parsed;
    return 0;
}

/* The length in bytes of the character at `text` if it is printable, else 0. */
static size_t get_printable_length(const char *text)
{
    if ((unsigned char)*text < 0x80)
        return *text >= ' ' && *text != 0x7f;
    static locale_t utf8;
    if (!utf8)
        utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    locale_t previous = uselocale(utf8);
    wchar_t character = 0;
    size_t length = mbrtowc(&character, text, strnlen(text, 4), &(mbstate_t){});
    uselocale(previous);
    return length <= 4 && character >= 0xa0 && character <= 0x10ffff ? length : 0;
}

char *escape_text(const char *text)
{
    char *copy = check_allocation(malloc(4 * strlen(text) + 1)), *end = copy;
    while (*text) {
        size_t length = get_printable_length(text);
        if (length > 0)
            end = mempcpy(end, text, length);
        else
            end += sprintf(end, "\\x%02x", (unsigned char)*text);
        text += MAX(length, 1);
    }
    *end = '\0';
    return copy;
}

char *escape_prefix(const char *text, size_t size)
{
    AUTO_FREE char *start = check_allocation(strndup(text, size));
    return escape_text(start);
}

json_t *json_from_seconds(double seconds)
{
    return json_real(round(seconds * 1e3) / 1e3);
}

char *escape_lines(const char *text, const char *indentation)
{
    AUTO_STRINGS lines = split_string(text, "\r\n");
    for (size_t i = 0; i < lines.count; i++) {
        AUTO_FREE char *raw = lines.items[i], *line = escape_text(raw);
        lines.items[i] = format_string("%s%s", indentation, line);
    }
    return join_strings(&lines, "\n");
}
