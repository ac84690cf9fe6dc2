/* The functions of TVM's test suite, which users call to smoke-test a server. */
#include "base/error.h"
#include "session/functions/functions.h"

#include <stdckdint.h>

static double convert_to_double(const struct value *number)
{
    return number->type == TYPE_FLOAT ? number->real : (double)number->integer;
}

static int add_numbers(const struct value *a, const struct value *b, struct value *result)
{
    if (a->type == TYPE_FLOAT || b->type == TYPE_FLOAT) {
        *result = FLOAT_VALUE(convert_to_double(a) + convert_to_double(b));
        return 0;
    }
    *result = INT_VALUE(0);
    return ckd_add(&result->integer, a->integer, b->integer)
               ? fail("OverflowError: the sum does not fit in 64 bits")
               : 0;
}

static int add_one(const struct invocation *call)
{
    return add_numbers(&call->args[0], &INT_VALUE(1), call->result);
}

static int add_captured(const struct invocation *call)
{
    return add_numbers(call->captured, &call->args[0], call->result);
}

static int add_to_lhs(const struct invocation *call)
{
    static const struct native adder = {"the result of add_to_lhs", "n", add_captured};
    return return_object(call->result, native_new(&adder, nullptr, call->args[0]));
}

/* The shortest form that parses to the same value, as Python prints it. */
static char *format_shortest(double real)
{
    for (int digits = 15;; digits++) {
        AUTO_FREE char *text = format_string("%.*g", digits, real);
        if (digits == 17 || strtod(text, nullptr) == real)
            return format_string("%s%s", text, strpbrk(text, ".en") ? "" : ".0");
    }
}

static int join_with_colon(const struct invocation *call)
{
    const struct value *value = &call->args[1];
    AUTO_FREE char *formatted =
        value->type == TYPE_TEXT    ? copy_string(value->text)
        : value->type == TYPE_INT   ? format_string("%jd", (intmax_t)value->integer)
        : value->type == TYPE_FLOAT ? format_shortest(value->real)
        : value->type == TYPE_BOOL  ? copy_string(value->integer ? "True" : "False")
                                    : nullptr;
    if (!formatted)
        return fail("TypeError: argument 1 of rpc.test.strcat must be a string or a number");
    AUTO_FREE char *text = format_string("%s:%s", call->args[0].text, formatted);
    return return_text(call->result, text);
}

static int concatenate_strings(const struct invocation *call)
{
    AUTO_FREE char *text = format_string("%s%s", call->args[0].text, call->args[1].text);
    return return_text(call->result, text);
}

static int raise_value_error(const struct invocation *call)
{
    return fail("ValueError: %s", call->args[0].text);
}

static int raise_error(const struct invocation *call)
{
    return fail("%s: %s", call->args[0].text, call->args[1].text);
}

static int echo_argument(const struct invocation *call)
{
    *call->result = call->args[0];
    if (call->result->type >= TYPE_OBJECT)
        object_retain(call->result->object);
    return 0;
}

static int read_element(const DLTensor *tensor, int64_t index, double *element)
{
    size_t elements, size;
    if (get_tensor_size(tensor, PACKS_ALL, &elements, &size) < 0)
        return -1;
    if (index < 0 || (uint64_t)index >= elements)
        return fail("IndexError: index %jd is outside %zu elements", (intmax_t)index, elements);
    const char *data = is_cpu(tensor->device) ? get_tensor_data(tensor) : nullptr;
#define READ_AS(type, type_code)                                                                   \
    if (data && tensor->dtype.code == (type_code) && tensor->dtype.bits == 8 * sizeof(type)) {     \
        type stored;                                                                               \
        memcpy(&stored, data + (size_t)index * sizeof stored, sizeof stored);                      \
        *element = (double)stored;                                                                 \
        return 0;                                                                                  \
    }
    READ_AS(float, kDLFloat)
    READ_AS(double, kDLFloat)
    READ_AS(int32_t, kDLInt)
    READ_AS(int64_t, kDLInt)
    return fail("TypeError: the tensor must be on the CPU, and of 32-bit or 64-bit numbers");
}

static int expect_ones(const struct invocation *call)
{
    const DLTensor *tensor = call->args[0].descriptor;
    if (tensor->ndim != 2 || tensor->shape[0] != 3 || tensor->shape[1] != 4)
        return fail("AssertionError: the tensor's shape is not (3, 4)");
    for (int64_t i = 0; i < 12; i++) {
        double element;
        if (read_element(tensor, i, &element) < 0)
            return -1;
        if (element != 1)
            return fail("AssertionError: element %jd is %g, not 1", (intmax_t)i, element);
    }
    return 0;
}

static int get_tensor(const struct invocation *call)
{
    return return_object(call->result, object_retain(call->captured->object));
}

static int count_references(const struct invocation *call)
{
    *call->result = INT_VALUE(call->captured->object->reference_count);
    return 0;
}

static int get_element(const struct invocation *call)
{
    *call->result = FLOAT_VALUE(0);
    return read_element(call->count == 2 ? call->args[0].descriptor
                                         : &call->captured->tensor->descriptor,
                        call->args[call->count - 1].integer, &call->result->real);
}

static int get_remote_tensor_function(const struct invocation *call)
{
    static const struct native functions[] = {
        {"get_arr", "", get_tensor},
        {"ref_count", "", count_references},
        {"get_elem", "i", get_element},
        {"get_arr_elem", "ti", get_element},
        {},
    };
    const struct native *native = native_find(functions, call->args[0].text);
    if (!native)
        return fail("RuntimeError: unknown name %s", call->args[0].text);
    DLTensor descriptor = {nullptr, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &(int64_t){10}, nullptr, 0};
    struct value zeros;
    if (return_object(&zeros, tensor_allocate_on_cpu(&descriptor, 10 * sizeof(float), 0)) < 0)
        return -1;
    memset(zeros.tensor->descriptor.data, 0, zeros.tensor->size);
    return return_object(call->result, native_new(native, nullptr, zeros));
}

const struct native testing_functions[] = {
    {"rpc.test.addone", "n", add_one},
    {"rpc.test.add_to_lhs", "n", add_to_lhs},
    {"rpc.test.strcat", "s.", join_with_colon},
    {"rpc.test.runtime_str_concat", "ss", concatenate_strings},
    {"rpc.test.except", "s", raise_value_error},
    {"rpc.test.remote_tensor_func", "t", expect_ones},
    {"rpc.test.remote_return_nd", "s", get_remote_tensor_function},
    {"testing.echo", ".*", echo_argument},
    {"testing.test_raise_error", "ss", raise_error},
    {},
};
