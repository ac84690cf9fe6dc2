/* Half precision, workspace memory and signatures. */
#include "unit.h"

#include "runtime/builtin/workspace.h"
#include "runtime/half.h"
#include "runtime/object.h"

#include <math.h>

static void test_half_conversion_round_trips_and_rounds_ties_to_even(void **)
{
    assert_true(half_to_float(0x3c00) == 1 && half_to_float(0xfbff) == -65504);
    assert_true(half_to_float(1) == 0x1p-24F && isinf(half_to_float(0x7c00)));
    assert_true(isnan(half_to_float(half_from_double(NAN))));
    for (uint16_t half = 0; half < 0x7c00; half++) {
        double low = half_to_float(half), high = half == 0x7bff ? 65536 : half_to_float(half + 1);
        double middle = (low + high) / 2;
        assert_int_equal(half_from_double(-low), half | 0x8000);
        assert_int_equal(half_from_double(nextafter(middle, 0)), half);
        assert_int_equal(half_from_double(middle), half + (half & 1));
        assert_int_equal(half_from_double(nextafter(middle, high)), half + 1);
    }
}

static void test_workspace_is_aligned_and_reused(void **)
{
    void *small = workspace_allocate(kDLCPU, 0, 10, 0, 0);
    void *large = workspace_allocate(kDLCPU, 0, MIB(1), 0, 0);
    assert_int_equal(((uintptr_t)small | (uintptr_t)large) % 128, 0);
    workspace_free(kDLCPU, 0, small);
    workspace_free(kDLCPU, 0, large);
    assert_ptr_equal(workspace_allocate(kDLCPU, 0, 11, 0, 0), large);
    assert_ptr_equal(workspace_allocate(kDLCPU, 0, 10, 0, 0), small);
    assert_fails_with(!workspace_allocate(kDLCPU, 0, UINT64_MAX, 0, 0), "out of memory");
    workspace_free(kDLCPU, 0, small);
    workspace_free(kDLCPU, 0, large);
}

static void test_arguments_that_violate_signature_are_rejected(void **)
{
    struct value args[] = {TEXT_VALUE("a"), BOOL_VALUE(1), {}, INT_VALUE(2)};
    assert_int_equal(check_arguments("f", "siIn", args, 4), 0);
    assert_int_equal(check_arguments("f", "sI*", args, 4), 0);
    assert_int_equal(check_arguments("f", "s|i.", args, 1), 0);
    assert_fails_with(check_arguments("f", "si*", args, 4), "argument 2 of f must be an integer");
    assert_fails_with(check_arguments("f", "s|i", args, 3), "at most 2");
    assert_fails_with(check_arguments("f", "si", args, 1), "more than 1");
}

RUN_TESTS(TEST(test_half_conversion_round_trips_and_rounds_ties_to_even),
          TEST(test_workspace_is_aligned_and_reused),
          TEST(test_arguments_that_violate_signature_are_rejected))
