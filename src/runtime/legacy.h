/* The calling convention of kernels compiled by TVM 0.20 or older. */
#pragma once

#include "runtime/object.h"

union legacy_value {
    int64_t integer;
    void *pointer;
};

/* Both fail for objects. */
int convert_to_legacy(struct value value, union legacy_value *converted, int *tag);
int convert_from_legacy(union legacy_value value, int tag, struct value *converted);

typedef int legacy_kernel(union legacy_value *args, int *tags, int count,
                          union legacy_value *result, int *result_tag, void *unused);

/* Call an old kernel with current values, and a current function with an old kernel's values. */
int legacy_call_kernel(legacy_kernel *kernel, const struct value *args, int count,
                       struct value *result);
int legacy_call_function(struct function *function, union legacy_value *args, int *tags, int count,
                         union legacy_value *result, int *result_tag);
