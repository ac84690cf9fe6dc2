/* Wraps an installed runtime's objects, and calls its global functions. */
#include "runtime/installed/foreign.h"

#include "base/error.h"
#include "protocol/tvm/version.h"

void *wrap_foreign(const struct foreign_operations *operations, enum type type, void *foreign,
                   const DLTensor *descriptor)
{
    struct value wrapper;
    if (type == TYPE_FUNCTION) {
        wrapper.function = object_new(sizeof(struct function), type, operations->dispose);
        wrapper.function->call = operations->call;
    } else if (type == TYPE_MODULE) {
        wrapper.module = object_new(sizeof(struct module), type, operations->dispose);
        wrapper.module->find = operations->find;
        wrapper.module->import = operations->import;
    } else if (type == TYPE_TENSOR) {
        wrapper.tensor = tensor_wrap_foreign(descriptor, operations->packing, operations->dispose);
    } else {
        wrapper.object = object_new(sizeof(struct object), TYPE_OBJECT, operations->dispose);
    }
    if (wrapper.object)
        wrapper.object->foreign = foreign;
    else
        operations->dispose(&(struct object){type, .foreign = foreign});
    return wrapper.object;
}

int reject_builtin_argument(int index)
{
    return fail("argument %d belongs to the built-in runtime, so TVM's cannot take it", index);
}

int call_foreign_global(function_finder *find_function, const char *name, const struct value *args,
                        int count, struct value *result)
{
    AUTO_VALUE found = {};
    if (return_object(&found, find_function(name)) < 0)
        return fail("this TVM lacks the function %s", name);
    return function_call(found.function, args, count, result);
}

int get_foreign_attribute(function_finder *find_function, bool names_attributes, DLDevice device,
                          const char *name, struct value *result)
{
    int number = get_attribute_number(name);
    if (!names_attributes && number < 0)
        return 0;
    struct value attribute = names_attributes ? TEXT_VALUE(name) : INT_VALUE(number);
    int status = call_foreign_global(
        find_function, "runtime.GetDeviceAttr",
        VALUE_LIST(INT_VALUE(device.device_type), INT_VALUE(device.device_id), attribute), result);
    if (status == 0 || !string_equal(name, "exist"))
        return status;
    *result = INT_VALUE(0);
    return 0;
}
