/* Fills tensors with test data. Every device, and the tuner, generates the same values. */
#pragma once

#include "protocol/tvm/measure_task.h"

/* A tensor's elements in memory. `type` is a result of get_element_type(). */
struct layout {
    DLDataType type;
    size_t element_count;
    const struct layout_digit *digits;
    size_t digit_count;
    const uint32_t *table; /* optional */
};

static inline size_t get_layout_size(const struct layout *layout)
{
    return layout->element_count * (layout->type.bits / 8U);
}

void generate_test_data(const struct data_spec *spec, const struct layout *layout, void *elements);
/* Copies `source`, which has `source_count` elements in logical order. */
void arrange_test_data(const void *source, size_t source_count, const struct layout *layout,
                       void *elements);
