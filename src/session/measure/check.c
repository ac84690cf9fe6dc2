/* Element-wise comparison, and summaries. */
#include "session/measure/check.h"

#include "base/error.h"
#include "session/hash.h"
#include "session/measure/elements.h"

#include <math.h>

constexpr double SUMMARISED_VALUE_MAX = 1e140; /* a sum of its squares is finite */

struct mismatches {
    size_t count, first_position;
    double actual, expected, tolerance;
};

static struct mismatches find_mismatches(const struct layout *layout, const char *contents,
                                         const char *reference, double tolerance_unit)
{
    double tolerances[UINT8_MAX + 1] = {[TOLERANCE_EXACT] = 0};
    for (int code = 1; code < TOLERANCE_UNCHECKED; code++)
        tolerances[code] = code > 4 ? 2 * tolerances[code - 4] : tolerance_unit * exp2(code / 4.0);
    const uint8_t *codes = (const uint8_t *)reference + get_layout_size(layout);
    size_t width = layout->type.bits / 8U;
    bool exceeds_double = is_integer_type(layout->type) && width == 8;
    struct mismatches found = {};
    for (size_t start = 0; start < layout->element_count; start += ELEMENT_BLOCK_SIZE) {
        size_t count = MIN(layout->element_count - start, ELEMENT_BLOCK_SIZE);
        const char *left = contents + start * width, *right = reference + start * width;
        if (memcmp(left, right, count * width) == 0)
            continue;
        double actual[ELEMENT_BLOCK_SIZE], expected[ELEMENT_BLOCK_SIZE];
        load_elements(layout->type, left, count, actual);
        load_elements(layout->type, right, count, expected);
        for (size_t i = 0; i < count; i++) {
            uint8_t code = codes[start + i];
            bool is_close = exceeds_double && code == TOLERANCE_EXACT
                                ? memcmp(left + i * 8, right + i * 8, 8) == 0
                                : fabs(actual[i] - expected[i]) <= tolerances[code];
            if (!is_close && code != TOLERANCE_UNCHECKED && found.count++ == 0)
                found = (struct mismatches){1, start + i, actual[i], expected[i], tolerances[code]};
        }
    }
    return found;
}

static char *format_position(const DLTensor *descriptor, size_t position)
{
    char *text = copy_string("");
    for (int axis = descriptor->ndim; axis-- > 0;) {
        AUTO_FREE char *inner = text;
        size_t extent = (size_t)descriptor->shape[axis];
        text = format_string("%zu%s%s", position % extent, *inner ? ", " : "", inner);
        position /= extent;
    }
    return text;
}

int check_output(const struct job *job, uint32_t set, size_t index, const void *contents)
{
    const struct task_entry *entry = get_task_entry(job, set, index);
    const struct job_argument *argument = &job->arguments[index];
    struct mismatches found =
        find_mismatches(&argument->layout, contents, job->task.data + entry->expected_offset,
                        entry->tolerance_unit);
    if (found.count == 0)
        return 0;
    AUTO_FREE char *position = format_position(&argument->descriptor, found.first_position);
    int digit_count = argument->layout.type.bits == 64 ? 17 : 10;
    return fail("wrong result: output argument %zu differs from the reference in %zu of %zu "
                "elements; element [%s] is %.*g, expected %.*g with tolerance %.2g",
                index, found.count, argument->layout.element_count, position, digit_count,
                found.actual, digit_count, found.expected, found.tolerance);
}

void summarise_output(const struct job *job, size_t index, const void *contents,
                      struct output_summary *summary)
{
    const struct layout *layout = &job->arguments[index].layout;
    *summary = (struct output_summary){(uint32_t)index, job->header.summary_tolerance};
    size_t part_size = howmany(layout->element_count, SUMMARY_PART_COUNT);
    for (size_t start = 0, count; start < layout->element_count; start += count) {
        count = MIN(layout->element_count - start, part_size - start % part_size);
        count = MIN(count, ELEMENT_BLOCK_SIZE);
        double values[ELEMENT_BLOCK_SIZE], sum = 0, squares = 0;
        load_elements(layout->type, (const char *)contents + start * (layout->type.bits / 8U),
                      count, values);
        for (size_t i = 0; i < count; i++) {
            /* An arbitrary constant, so that one such value does not hide the rest of its part. */
            double value = fabs(values[i]) < SUMMARISED_VALUE_MAX ? values[i] : M_PI;
            sum += value * (1 - (int)(hash_u32((uint32_t)(start + i)) & 2));
            squares += value * value;
        }
        auto part = &summary->parts[start / part_size];
        part->sum += sum;
        part->norm = sqrt(part->norm * part->norm + squares);
    }
}
