/* Lists of strings: words, argument vectors and environments. */
#include "base/strings.h"

#include <stdarg.h>
#include <stdio.h>

static void append_owned(struct strings *list, char *text)
{
    list->items = check_allocation(reallocarray(list->items, list->count + 2, sizeof *list->items));
    list->items[list->count++] = text;
    list->items[list->count] = nullptr;
}

void strings_add(struct strings *list, const char *text)
{
    append_owned(list, copy_string(text));
}

void strings_extend(struct strings *list, const struct strings *other)
{
    for (size_t i = 0; i < other->count; i++)
        strings_add(list, other->items[i]);
}

void strings_clear(struct strings *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct strings){};
}

bool strings_contain(const struct strings *list, const char *text)
{
    for (size_t i = 0; i < list->count; i++)
        if (string_equal(list->items[i], text))
            return true;
    return false;
}

struct strings split_string(const char *text, const char *separators)
{
    struct strings words = {};
    while (text && *(text += strspn(text, separators))) {
        size_t length = strcspn(text, separators);
        append_owned(&words, check_allocation(strndup(text, length)));
        text += length;
    }
    return words;
}

/* `name` ends at its NUL or at its first '='. */
static char **find_variable(const struct strings *variables, const char *name)
{
    size_t length = strcspn(name, "=");
    for (size_t i = 0; i < variables->count; i++)
        if (strncmp(variables->items[i], name, length) == 0 && variables->items[i][length] == '=')
            return &variables->items[i];
    return nullptr;
}

void strings_set_variable(struct strings *variables, const char *pattern, ...)
{
    char *assignment;
    va_list args;
    va_start(args, pattern);
    if (vasprintf(&assignment, pattern, args) < 0)
        exit_out_of_memory();
    va_end(args);
    char **existing = find_variable(variables, assignment);
    if (!existing) {
        append_owned(variables, assignment);
        return;
    }
    free(*existing);
    *existing = assignment;
}

const char *strings_get_variable(const struct strings *variables, const char *name)
{
    char **assignment = find_variable(variables, name);
    return assignment ? strchr(*assignment, '=') + 1 : nullptr;
}

char *join_strings(const struct strings *list, const char *separator)
{
    size_t size = 1;
    for (size_t i = 0; i < list->count; i++)
        size += strlen(separator) + strlen(list->items[i]);
    char *text = check_allocation(calloc(1, size)), *end = text;
    for (size_t i = 0; i < list->count; i++)
        end = stpcpy(stpcpy(end, i ? separator : ""), list->items[i]);
    return text;
}
