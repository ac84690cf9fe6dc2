/* Groups equivalent output summaries, for the vote among candidates that have no reference. */
#pragma once

#include "base/buffer.h"

/* All zero is a valid empty set. */
struct output_classes {
    struct buffer *summaries; /* the first of each class */
    int count;
};

/* Returns the summary's class, which may be a new one, or -1. */
int output_classes_find(struct output_classes *classes, const void *summary, size_t size);
void output_classes_clear(struct output_classes *classes);
