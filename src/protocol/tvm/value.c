/* Type codes, signature checks and tensor sizes. */
#include "protocol/tvm/value.h"

#include "base/error.h"

#include <stdckdint.h>

static_assert(sizeof(struct value) == 16, "TVM's kernels read values directly");

static const int8_t types_by_legacy_tag[] = {
    TYPE_INT,      TYPE_INT,    TYPE_FLOAT,      TYPE_POINTER, TYPE_NONE,
    TYPE_DTYPE,    TYPE_DEVICE, TYPE_DESCRIPTOR, TYPE_OBJECT,  TYPE_MODULE,
    TYPE_FUNCTION, TYPE_TEXT,   TYPE_SPAN,       -1,           -1,
    TYPE_BOOL,
};

int get_legacy_tag(int type)
{
    if (type == TYPE_DESCRIPTOR) /* fast path: nearly every argument of a timed call */
        return TYPE_DESCRIPTOR;
    for (int tag = 0; tag < (int)COUNT(types_by_legacy_tag); tag++)
        if (types_by_legacy_tag[tag] == type)
            return tag;
    return -1;
}

int get_type_from_legacy_tag(int tag)
{
    return tag >= 0 && tag < (int)COUNT(types_by_legacy_tag) ? types_by_legacy_tag[tag] : -1;
}

static const struct parameter_type {
    char letter;
    int type, other_type;
    const char *description;
} parameter_types[] = {
    {'i', TYPE_INT, TYPE_BOOL, "an integer"},
    {'n', TYPE_INT, TYPE_FLOAT, "a number"},
    {'s', TYPE_TEXT, TYPE_TEXT, "a string"},
    {'b', TYPE_SPAN, TYPE_TEXT, "bytes"},
    {'t', TYPE_DESCRIPTOR, TYPE_DESCRIPTOR, "a tensor"},
    {'d', TYPE_DEVICE, TYPE_DEVICE, "a device"},
    {'y', TYPE_DTYPE, TYPE_DTYPE, "a data type"},
    {'p', TYPE_POINTER, TYPE_POINTER, "a pointer"},
    {'m', TYPE_MODULE, TYPE_MODULE, "a module"},
};

int check_arguments(const char *function_name, const char *signature, const struct value *args,
                    int count)
{
    const char *next = signature;
    bool is_optional = false;
    for (int i = 0; i < count; i++) {
        if (*next == '|')
            is_optional = *next++;
        if (!*next)
            return fail("TypeError: %s takes at most %d arguments, but got %d", function_name, i,
                        count);
        char letter = *next == '*' ? next[-1] : *next++;
        int type = args[i].type;
        for (const struct parameter_type *expected = parameter_types;
             expected < parameter_types + COUNT(parameter_types); expected++)
            if ((letter | ' ') == expected->letter && type != expected->type &&
                type != expected->other_type && (letter == expected->letter || type != TYPE_NONE))
                return fail("TypeError: argument %d of %s must be %s", i, function_name,
                            expected->description);
    }
    if (!is_optional && !strchr("|*", *next))
        return fail("TypeError: %s takes more than %d arguments", function_name, count);
    return 0;
}

int get_tensor_size(const DLTensor *descriptor, enum packing packing, size_t *element_count,
                    size_t *byte_count)
{
    DLDataType type = descriptor->dtype;
    uint64_t count = 1, scalar_count, bit_count, width = (uint64_t)type.bits * type.lanes;
    if (packing == PACKS_NOTHING || (packing == PACKS_ALL_BUT_UINT1 && is_uint1(type)))
        width = howmany(width, 8) * 8;
    bool is_invalid = false;
    for (int i = 0; i < descriptor->ndim; i++)
        is_invalid |= descriptor->shape[i] < 0 || ckd_mul(&count, count, descriptor->shape[i]);
    if (is_invalid || ckd_mul(&scalar_count, count, type.lanes) ||
        ckd_mul(&bit_count, count, width) || MAX(bit_count / 8, scalar_count) > SIZE_MAX / 16)
        return fail("a tensor's shape is negative or impossibly large");
    *element_count = (size_t)scalar_count;
    *byte_count = (size_t)((bit_count + 7) / 8);
    return 0;
}
