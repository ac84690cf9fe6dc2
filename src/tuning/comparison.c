/* Compares output summaries part by part. */
#include "tuning/comparison.h"

#include "protocol/tvm/measure_task.h"

#include <math.h>

static bool are_outputs_equivalent(const struct output_summary *first,
                                   const struct output_summary *second)
{
    double mean_norm = 0;
    for (size_t i = 0; i < SUMMARY_PART_COUNT; i++)
        mean_norm += (first->parts[i].norm + second->parts[i].norm) / (2 * SUMMARY_PART_COUNT);
    for (size_t i = 0; i < SUMMARY_PART_COUNT; i++) {
        double norm = (first->parts[i].norm + second->parts[i].norm) / 2 + mean_norm;
        if (!(fabs(first->parts[i].sum - second->parts[i].sum) <= first->tolerance * norm))
            return false;
    }
    return first->argument_index == second->argument_index;
}

bool are_summaries_equivalent(const void *first, size_t first_size, const void *second,
                              size_t second_size)
{
    struct output_summary left, right;
    if (first_size != second_size)
        return false;
    for (size_t offset = 0; offset + sizeof left <= first_size; offset += sizeof left) {
        memcpy(&left, (const char *)first + offset, sizeof left);
        memcpy(&right, (const char *)second + offset, sizeof right);
        if (!are_outputs_equivalent(&left, &right))
            return false;
    }
    return true;
}
