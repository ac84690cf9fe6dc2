/* Converts values to and from the legacy calling convention. */
#include "runtime/legacy.h"

#include "base/error.h"

int convert_to_legacy(struct value value, union legacy_value *converted, int *tag)
{
    /* Kernels before 0.18 have no Boolean type, and later ones accept an integer for it. */
    *tag = get_legacy_tag(value.type == TYPE_BOOL ? TYPE_INT : value.type);
    converted->integer = value.integer;
    return *tag < 0 || value.type >= TYPE_OBJECT
               ? fail("a kernel of TVM 0.20 or older cannot take an object as an argument")
               : 0;
}

int convert_from_legacy(union legacy_value value, int tag, struct value *converted)
{
    int type = get_type_from_legacy_tag(tag);
    if (type < 0 || type >= TYPE_OBJECT)
        return fail("a kernel of TVM 0.20 or older cannot return an object");
    *converted = (struct value){type, .integer = type == TYPE_NONE ? 0 : value.integer};
    return 0;
}

int legacy_call_kernel(legacy_kernel *kernel, const struct value *args, int count,
                       struct value *result)
{
    union legacy_value values[count + 1], returned = {};
    int tags[count + 1], returned_tag = LEGACY_NONE;
    for (int i = 0; i < count; i++)
        if (convert_to_legacy(args[i], &values[i], &tags[i]) < 0)
            return -1;
    if (kernel(values, tags, count, &returned, &returned_tag, nullptr) != 0)
        return -1;
    return convert_from_legacy(returned, returned_tag, result);
}

int legacy_call_function(struct function *function, union legacy_value *args, int *tags, int count,
                         union legacy_value *result, int *result_tag)
{
    struct value values[count + 1];
    AUTO_VALUE returned = {};
    for (int i = 0; i < count; i++)
        if (convert_from_legacy(args[i], tags[i], &values[i]) < 0)
            return -1;
    if (function_call(function, values, count, &returned) < 0)
        return -1;
    return convert_to_legacy(returned, result, result_tag);
}
