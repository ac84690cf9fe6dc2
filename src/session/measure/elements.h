/* Converts between arrays of any element type and arrays of double. */
#pragma once

#include "base/util.h"

#include <dlpack/dlpack.h>

/* Callers convert this many elements at a time, on the stack. */
enum { ELEMENT_BLOCK_SIZE = 256 };

/* `dtype` itself if the functions below support it, and otherwise uint8. */
DLDataType get_element_type(DLDataType dtype);
bool is_integer_type(DLDataType type);

/* A type of 16 bits or fewer loads its infinities as NaN. */
void load_elements(DLDataType type, const void *elements, size_t count, double *values);
/* Truncates. A value that would be subnormal in a type of 16 bits or fewer becomes zero. */
void store_elements(DLDataType type, const double *values, size_t count, void *elements);
