/* Aligned columns of text for a terminal. */
#pragma once

#include "base/strings.h"

/* The number of characters in UTF-8 text. */
int get_text_width(const char *text);

/* The cells are added row by row. nullptr, an empty text and a negative number are shown as "-". */
void table_add_text(struct strings *cells, const char *text);
void table_add_integer(struct strings *cells, long long number);
void table_add_duration(struct strings *cells, double seconds);

/*
 * Prints the table, and clears `cells`. `title` may be nullptr. Spaces separate
 * the `headings`. A column whose heading begins with '?' is omitted if it has no values.
 */
void table_print(const char *title, const char *headings, struct strings *cells);
