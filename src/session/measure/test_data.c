/* Generates each element from its logical index, so that every layout holds the same values. */
#include "session/measure/test_data.h"

#include "session/hash.h"
#include "session/measure/elements.h"

struct layout_cursor {
    const struct layout *layout;
    size_t position;
    uint32_t logical_index, digit_values[LAYOUT_DIGIT_COUNT_MAX];
};

/* Advances by `count` positions, which must not pass the end of the last digit. */
static void advance_digits(struct layout_cursor *cursor, uint32_t count)
{
    for (size_t i = cursor->layout->digit_count; i-- > 0; count = 1) {
        struct layout_digit digit = cursor->layout->digits[i];
        cursor->logical_index += digit.logical_stride * count;
        if ((cursor->digit_values[i] += count) < digit.extent)
            return;
        cursor->digit_values[i] = 0;
        cursor->logical_index -= digit.logical_stride * digit.extent;
    }
}

static void expand_digits(struct layout_cursor *cursor, uint32_t *indices, size_t count)
{
    size_t last = cursor->layout->digit_count - 1;
    struct layout_digit digit = cursor->layout->digits[last];
    for (uint32_t run_length; count > 0; count -= run_length, indices += run_length) {
        run_length = (uint32_t)MIN(count, MAX(digit.extent - cursor->digit_values[last], 1));
        for (uint32_t i = 0, start = cursor->logical_index; i < run_length; i++)
            indices[i] = start + i * digit.logical_stride;
        advance_digits(cursor, run_length);
    }
}

/* Returns the number of indices, which is 0 at the end. */
static size_t read_logical_indices(struct layout_cursor *cursor,
                                   uint32_t indices[static ELEMENT_BLOCK_SIZE])
{
    const struct layout *layout = cursor->layout;
    size_t start = cursor->position;
    size_t count = MIN(layout->element_count - start, ELEMENT_BLOCK_SIZE);
    cursor->position += count;
    if (layout->table)
        memcpy(indices, layout->table + start, count * sizeof *indices);
    else if (layout->digit_count == 0)
        for (size_t i = 0; i < count; i++)
            indices[i] = (uint32_t)(start + i);
    else
        expand_digits(cursor, indices, count);
    return count;
}

static void generate_values(const struct data_spec *spec, const uint32_t *indices, size_t count,
                            double *values)
{
    bool skips_zero = spec->low < 0 && spec->high > 0;
    uint64_t choice_count = (uint64_t)(spec->high - spec->low) + !skips_zero;
    uint32_t key = hash_u32(spec->seed + 0x9e3779b9);
    for (size_t i = 0; i < count; i++) {
        int64_t integer = spec->low + (int64_t)(hash_u32(indices[i] + key) * choice_count >> 32);
        values[i] = (double)(integer + (skips_zero & (integer >= 0))) * spec->scale;
    }
    if (spec->density >= 1)
        return;
    uint32_t threshold = (uint32_t)(spec->density * 0x1p32);
    for (size_t i = 0; i < count; i++)
        values[i] *= hash_u32(hash_u32(indices[i]) ^ key) < threshold;
}

void generate_test_data(const struct data_spec *spec, const struct layout *layout, void *elements)
{
    struct layout_cursor cursor = {layout};
    uint32_t indices[ELEMENT_BLOCK_SIZE];
    double values[ELEMENT_BLOCK_SIZE];
    size_t size = get_layout_size(layout), offset = 0;
    bool is_constant = spec->low == spec->high && spec->density >= 1;
    while (offset < size && !(is_constant && offset > 0)) {
        size_t count = read_logical_indices(&cursor, indices);
        generate_values(spec, indices, count, values);
        store_elements(layout->type, values, count, (char *)elements + offset);
        offset += count * (layout->type.bits / 8U);
    }
    for (size_t block_size = offset; offset < size; offset += block_size)
        memcpy((char *)elements + offset, elements, MIN(block_size, size - offset));
}

void arrange_test_data(const void *source, size_t source_count, const struct layout *layout,
                       void *elements)
{
    if (!layout->table && layout->digit_count == 0) {
        memcpy(elements, source, get_layout_size(layout));
        return;
    }
    struct layout_cursor cursor = {layout};
    uint32_t indices[ELEMENT_BLOCK_SIZE];
    size_t width = layout->type.bits / 8U;
    char *target = elements;
    for (size_t count; (count = read_logical_indices(&cursor, indices)) > 0;)
        for (size_t i = 0; i < count; i++, target += width)
            if (indices[i] < source_count)
                memcpy(target, (const char *)source + indices[i] * width, width);
            else
                memset(target, 0, width);
}
