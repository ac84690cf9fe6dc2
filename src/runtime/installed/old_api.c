/* Converts values to and from an old TVM's, and calls its functions. */
#include "runtime/installed/old_api.h"

#include "base/error.h"

#include <dlfcn.h>

enum { LEGACY_ARRAY = 13 };

struct old_api old_api;

int fail_with_old_error(const char *missing_function)
{
    return missing_function ? fail("this TVM lacks the function %s", missing_function)
                            : fail("%s", old_api.TVMGetLastError());
}

static void dispose_foreign(struct object *object)
{
    int (*dispose)(void *) = object->type == TYPE_FUNCTION ? old_api.TVMFuncFree
                             : object->type == TYPE_MODULE ? old_api.TVMModFree
                             : object->type == TYPE_TENSOR ? old_api.TVMArrayFree
                                                           : old_api.TVMObjectFree;
    if (dispose)
        dispose(object->foreign);
}

static const struct foreign_operations operations;

static int find_in_module(struct module *module, const char *name, bool in_imports,
                          struct value *result)
{
    void *function = nullptr;
    if (OLD(TVMModGetFunction, module->object.foreign, name, in_imports, &function) < 0)
        return -1;
    return function
               ? return_object(result, wrap_foreign(&operations, TYPE_FUNCTION, function, nullptr))
               : 0;
}

static int import_module(struct module *parent, struct module *child)
{
    if (!child->object.foreign)
        return fail("the module belongs to the built-in runtime, so TVM's cannot take it");
    return OLD(TVMModImport, parent->object.foreign, child->object.foreign);
}

struct module *old_wrap_module(void *foreign)
{
    return wrap_foreign(&operations, TYPE_MODULE, foreign, nullptr);
}

/* Takes ownership of a returned object. A returned string is valid only until the next call. */
static int convert_result(union legacy_value returned, int tag, struct value *result)
{
    const struct span *span = returned.pointer;
    int type = tag == LEGACY_ARRAY ? TYPE_TENSOR : get_type_from_legacy_tag(tag);
    switch (type) {
    case TYPE_TEXT:
        return return_text(result, returned.pointer);
    case TYPE_SPAN:
        return return_blob(result, TYPE_BYTES, span->data, span->size);
    case TYPE_OBJECT ... TYPE_MODULE: /* an array's handle is the address of its descriptor */
        return return_object(
            result, wrap_foreign(&operations, (enum type)type, returned.pointer, returned.pointer));
    default:
        return convert_from_legacy(returned, tag, result);
    }
}

static int call_function(struct function *function, const struct value *args, int count,
                         struct value *result)
{
    union legacy_value values[count + 1], returned = {};
    int tags[count + 1], returned_tag = LEGACY_NONE;
    for (int i = 0; i < count; i++) {
        if (args[i].type >= TYPE_OBJECT && args[i].object->foreign) {
            values[i].pointer = args[i].object->foreign;
            tags[i] = args[i].type == TYPE_TENSOR ? LEGACY_ARRAY : get_legacy_tag(args[i].type);
        } else if (convert_to_legacy(args[i], &values[i], &tags[i]) < 0) {
            return reject_builtin_argument(i);
        }
    }
    if (old_api.TVMFuncCall(function->object.foreign, values, tags, count, &returned,
                            &returned_tag) != 0)
        return fail_with_old_error(nullptr);
    return convert_result(returned, returned_tag, result);
}

static const struct foreign_operations operations = {dispose_foreign, call_function, find_in_module,
                                                     import_module, PACKS_NOTHING};

struct function *old_find_function(const char *name)
{
    void *function = nullptr;
    old_api.TVMFuncGetGlobal(name, &function);
    return function ? wrap_foreign(&operations, TYPE_FUNCTION, function, nullptr) : nullptr;
}

#define BIND(name, parameters) old_api.name = dlsym(library, #name);

int old_bind(void *library)
{
    OLD_FUNCTIONS(BIND)
    BIND(TVMGetLastError, ())
    if (!old_api.TVMFuncGetGlobal || !old_api.TVMFuncCall || !old_api.TVMGetLastError)
        return fail("the library has neither the C interface of TVM 0.20 and older, nor the "
                    "libtvm_ffi.so of 0.22 and later, so it is 0.21 or incomplete");
    return 0;
}
