/* The measurement protocol, element conversions, and the comparison of summaries. */
#include "unit.h"

#include "session/measure/check.h"
#include "session/measure/elements.h"
#include "tuning/comparison.h"

#include <math.h>

static void test_reply_survives_encoding_and_truncation_is_rejected(void **)
{
    struct measure_reply reply = {MEASURE_CRASHED, 1.5, 3, true, false, 4, "text", "abcd"}, decoded;
    char bytes[MEASURE_REPLY_SIZE_MAX];
    size_t size = measure_encode_reply(&reply, bytes);
    assert_int_equal(measure_decode_reply(bytes, size, &decoded), 0);
    assert_true(decoded.outcome == MEASURE_CRASHED && decoded.seconds == 1.5 &&
                decoded.sample_count == 3 && decoded.is_disturbed && !decoded.is_isolated);
    assert_string_equal(decoded.message, "text");
    assert_memory_equal(decoded.summary, "abcd", decoded.summary_size);
    for (size_t shorter = 0; shorter < size - strlen("text"); shorter++)
        assert_int_equal(measure_decode_reply(bytes, shorter, &decoded), -1);
}

static void test_narrow_floats_load_extreme_and_nonfinite_values(void **)
{
    static const struct {
        DLDataType type;
        uint16_t bits;
        double expected;
    } cases[] = {
        {{kDLFloat, 16, 1}, 0xfbff, -65504},
        {{kDLFloat, 16, 1}, 0x0001, 0x1p-24},
        {{kDLFloat, 16, 1}, 0x7c00, NAN},
        {{kDLBfloat, 16, 1}, 0x3fc0, 1.5},
        {{10, 8, 1}, 0x7e, 448},
        {{10, 8, 1}, 0xff, NAN},
        {{11, 8, 1}, 0x7f, 240},
        {{11, 8, 1}, 0x80, NAN},
        {{12, 8, 1}, 0x7b, 57344},
        {{12, 8, 1}, 0x81, -0x1p-16},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        double value;
        load_elements(cases[i].type, &cases[i].bits, 1, &value);
        assert_true(isnan(cases[i].expected) ? isnan(value) : value == cases[i].expected);
    }
}

static void test_summaries_differ_for_one_element_but_not_for_rounding(void **)
{
    float values[10'000];
    struct job_argument argument = {.layout = {{kDLFloat, 32, 1}, COUNT(values)}};
    struct job job = {.header = {.summary_tolerance = 5e-4F}, .arguments = &argument};
    struct output_summary original, changed;
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = (float)(i % 7) - 3.5F;
    summarise_output(&job, 0, values, &original);
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] *= 1 + 1e-5F * (float)(i % 3);
    summarise_output(&job, 0, values, &changed);
    assert_true(are_summaries_equivalent(&original, sizeof original, &changed, sizeof changed));
    assert_false(are_summaries_equivalent(&original, sizeof original, &changed, 0));
    values[COUNT(values) - 1] += 1;
    summarise_output(&job, 0, values, &changed);
    assert_false(are_summaries_equivalent(&original, sizeof original, &changed, sizeof changed));
}

RUN_TESTS(TEST(test_reply_survives_encoding_and_truncation_is_rejected),
          TEST(test_narrow_floats_load_extreme_and_nonfinite_values),
          TEST(test_summaries_differ_for_one_element_but_not_for_rounding))
