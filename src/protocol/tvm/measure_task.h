/*
 * What a device needs to call and check a candidate: its task's test data and expected outputs, and
 * its own argument shapes. rpcstack/tuning/_reference_format.py writes both.
 */
#pragma once

#include "base/util.h"

#include <dlpack/dlpack.h>

enum { TASK_SET_COUNT_MAX = 256, LAYOUT_DIGIT_COUNT_MAX = 64, SUMMARY_PART_COUNT = 64 };

/* A task is this header, a task_entry for each argument of each data set, and then their arrays. */
struct task_header {
    uint32_t argument_count;
    uint32_t set_count;
    uint32_t timed_set_count; /* the first sets are timed, and their mean is reported */
    float summary_tolerance;  /* relative; 0 unless outputs are to be summarised */
};

enum argument_role : uint32_t {
    ARGUMENT_INPUT,   /* read-only */
    ARGUMENT_OUTPUT,  /* written, and perhaps read first */
    ARGUMENT_UNKNOWN, /* probably an input, but writable */
};

/*
 * Each element is `scale` times a pseudo-random integer that depends on its logical index. A range
 * that has both signs excludes zero.
 */
struct data_spec {
    int64_t low, high; /* inclusive, and less than 2^32 apart */
    double scale;
    float density; /* the fraction of elements that are not replaced by zero */
    uint32_t seed;
};

/*
 * Offsets count from the start of the task, and 0 means none. The arrays have the argument's type
 * and logical order, and are aligned to 8 bytes. A vector type, or one of under a byte, is taken as
 * an array of uint8.
 */
struct task_entry {
    struct data_spec spec;
    uint64_t literal_offset; /* initial contents that replace the generated ones */
    /* The expected values, and then a tolerance code of one byte for each. */
    uint64_t expected_offset;
    double tolerance_unit;
    uint32_t element_count;
    enum argument_role role;
};

/* Any other code c allows a difference of tolerance_unit * 2^(c / 4). */
enum { TOLERANCE_EXACT = 0, TOLERANCE_UNCHECKED = 255 };

/*
 * A signature has this for each argument, followed by int64_t shape[dimension_count], by
 * layout_digit[digit_count], and by uint32_t logical_index[table_size], which is even. With neither
 * digits nor a table, the argument is in logical order. A table index past the last element stands
 * for padding.
 */
struct signature_entry {
    DLDataType dtype;
    uint32_t dimension_count, digit_count, table_size;
};

/* One digit of an element's position in memory, most significant first. */
struct layout_digit {
    uint32_t extent, logical_stride;
};

/* A reply's summary has one of these for each argument that the candidate wrote. */
struct output_summary {
    uint32_t argument_index;
    float tolerance;
    /* Elements get random signs, so two sums differ by about the norm of the difference. */
    struct {
        double sum, norm;
    } parts[SUMMARY_PART_COUNT];
};

static_assert(sizeof(struct task_entry) == 64 && sizeof(struct signature_entry) == 16);
