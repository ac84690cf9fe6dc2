/* Formats cells, measures columns, and prints them aligned. */
#include "cli/table.h"

#include "base/text.h"

#include <stdio.h>

#define NO_VALUE "-"

int get_text_width(const char *text)
{
    int width = 0;
    for (; *text; text++)
        width += !is_utf8_continuation(*text);
    return width;
}

void table_add_text(struct strings *cells, const char *text)
{
    AUTO_FREE char *escaped = escape_text(text && *text ? text : NO_VALUE);
    strings_add(cells, escaped);
}

void table_add_integer(struct strings *cells, long long number)
{
    AUTO_FREE char *text = number < 0 ? nullptr : format_string("%lld", number);
    table_add_text(cells, text);
}

void table_add_duration(struct strings *cells, double seconds)
{
    long whole = (long)seconds;
    AUTO_FREE char *text = seconds < 0  ? nullptr
                           : whole < 60 ? format_string("%.1fs", seconds)
                           : whole < 3600
                               ? format_string("%ldm%02lds", whole / 60, whole % 60)
                               : format_string("%ldh%02ldm", whole / 3600, whole / 60 % 60);
    table_add_text(cells, text);
}

/* Returns 0 for a column that is omitted. */
static int measure_column(const struct strings *headings, const struct strings *cells,
                          size_t column)
{
    bool is_optional = *headings->items[column] == '?', has_value = false;
    int width = get_text_width(headings->items[column]) - is_optional;
    for (size_t i = column; i < cells->count; i += headings->count) {
        width = MAX(width, get_text_width(cells->items[i]));
        has_value |= !string_equal(cells->items[i], NO_VALUE);
    }
    return has_value || !is_optional ? width : 0;
}

static void print_cell(const char *text, int width, bool is_last)
{
    if (is_last)
        puts(text);
    else if (width > 0)
        printf("%s%*s", text, width - get_text_width(text) + 2, "");
}

void table_print(const char *title, const char *headings, struct strings *cells)
{
    AUTO_STRINGS columns = split_string(headings, " ");
    if (columns.count == 0)
        return;
    int widths[columns.count];
    if (title)
        printf("\n%s\n", title);
    for (size_t i = 0; i < columns.count; i++) {
        widths[i] = measure_column(&columns, cells, i);
        print_cell(columns.items[i] + (*columns.items[i] == '?'), widths[i],
                   i + 1 == columns.count);
    }
    for (size_t i = 0; i < cells->count; i++)
        print_cell(cells->items[i], widths[i % columns.count], (i + 1) % columns.count == 0);
    strings_clear(cells);
}
