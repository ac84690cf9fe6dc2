/* Compares each summary with the first member of every class. */
#include "client/tuning/output_classes.h"

#include "base/error.h"
#include "tuning/comparison.h"

int output_classes_find(struct output_classes *classes, const void *summary, size_t size)
{
    for (int i = 0; i < classes->count; i++)
        if (are_summaries_equivalent(buffer_data(&classes->summaries[i]),
                                     buffer_size(&classes->summaries[i]), summary, size))
            return i;
    struct buffer *summaries =
        reallocarray(classes->summaries, (size_t)classes->count + 1, sizeof *summaries);
    if (!summaries)
        return fail_out_of_memory();
    classes->summaries = summaries;
    summaries[classes->count] = (struct buffer){};
    if (buffer_try_append(&summaries[classes->count], summary, size) < 0)
        return fail_out_of_memory();
    return classes->count++;
}

void output_classes_clear(struct output_classes *classes)
{
    for (int i = 0; i < classes->count; i++)
        buffer_clear(&classes->summaries[i]);
    free(classes->summaries);
    *classes = (struct output_classes){};
}
