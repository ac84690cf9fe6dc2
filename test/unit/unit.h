/* cmocka, and what every unit test adds to it. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail

#include "base/error.h"

#define assert_fails_with(failed, text)                                                            \
    do {                                                                                           \
        assert_true(failed);                                                                       \
        if (!strstr(get_error_message(), text))                                                    \
            assert_string_equal(get_error_message(), text);                                        \
    } while (0)

#define TEST cmocka_unit_test
#define RUN_TESTS(...)                                                                             \
    int main()                                                                                     \
    {                                                                                              \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                           \
        return cmocka_run_group_tests(tests, nullptr, nullptr);                                    \
    }
