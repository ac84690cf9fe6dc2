/* Compares the outputs of candidates whose task has no reference. */
#pragma once

#include "base/util.h"

/* Whether the summaries of two measure_reply structures differ by no more than rounding allows. */
bool are_summaries_equivalent(const void *first, size_t first_size, const void *second,
                              size_t second_size);
