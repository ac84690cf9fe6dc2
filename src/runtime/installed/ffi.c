/* Converts values to and from TVM's, and calls its functions. */
#include "runtime/installed/ffi.h"

#include "base/error.h"
#include "runtime/registry.h"

#include <dlfcn.h>

/* The body follows the header: a tensor's descriptor, or the spans of a string or an error. */
enum { OBJECT_HEADER_SIZE = 24 };

/* DLPack 1's DLManagedTensorVersioned, which older headers lack, and then the shape. */
struct managed_tensor {
    uint32_t major_version, minor_version;
    struct tensor *owner;
    void (*dispose)(struct managed_tensor *);
    uint64_t flags;
    DLTensor descriptor;
    int64_t shape[];
};

typedef int tensor_allocator(DLTensor *prototype, struct managed_tensor **tensor, void *context,
                             void (*raise)(void *context, const char *kind, const char *message));

static const struct runtime *allocating_runtime;

static struct {
    int (*get_global)(const struct span *name, void **function);
    int (*call)(void *function, const struct value *args, int32_t count, struct value *result);
    int (*release)(void *object);
    void (*take_error)(void **error);
    void *(*get_stream)(int32_t type, int32_t id);
    int (*create)(void *self, int (*call)(void *, const struct value *, int32_t, struct value *),
                  void (*dispose)(void *), void **function);
    int (*set_global)(const struct span *name, void *function, int may_replace);
    int (*make_bytes)(const struct span *bytes, struct value *binary);
    void (*raise)(const char *kind, const char *message);
    int (*import_tensor)(struct managed_tensor *tensor, int32_t alignment, int32_t is_compact,
                         void **object);
    int (*set_allocator)(tensor_allocator *allocate, int is_global, tensor_allocator **previous);
} tvm;

static void *get_object_body(void *foreign)
{
    return (char *)foreign + OBJECT_HEADER_SIZE;
}

/* In an object's header, the type code follows the reference counts. */
static struct value convert_object(void *foreign)
{
    return (struct value){((int32_t *)foreign)[2], .pointer = foreign};
}

int ffi_fail_with_raised_error()
{
    void *error = nullptr;
    tvm.take_error(&error);
    if (!error)
        return fail("TVM failed without an error message");
    const struct span *parts = get_object_body(error);
    set_error("%.*s: %.*s", (int)parts[0].size, parts[0].data, (int)parts[1].size, parts[1].data);
    tvm.release(error);
    reject_python_function(get_error_message());
    return -1;
}

static void dispose_foreign(struct object *object)
{
    tvm.release(object->foreign);
}

static int find_in_module(struct module *module, const char *name, bool in_imports,
                          struct value *result)
{
    return FFI_CALL(result, "ffi.ModuleGetFunction", {TYPE_MODULE, .module = module},
                    TEXT_VALUE(name), BOOL_VALUE(in_imports));
}

static int import_module(struct module *parent, struct module *child)
{
    AUTO_VALUE no_result = {};
    return FFI_CALL(&no_result, "ffi.ModuleImportModule", {TYPE_MODULE, .module = parent},
                    {TYPE_MODULE, .module = child});
}

static int call_function(struct function *, const struct value *, int, struct value *);

static struct foreign_operations operations = {dispose_foreign, call_function, find_in_module,
                                               import_module};

/* Takes ownership of `returned`. */
static int convert_result(struct value returned, struct value *result)
{
    switch (returned.type) {
    case TYPE_STRING:
    case TYPE_BYTES: {
        const struct span *span = get_object_body(returned.pointer);
        int status = return_blob(result, (enum type)returned.type, span->data, span->size);
        tvm.release(returned.pointer);
        return status;
    }
    default:
        if (returned.type >= TYPE_OBJECT)
            return return_object(result,
                                 wrap_foreign(&operations, (enum type)returned.type,
                                              returned.pointer, get_object_body(returned.pointer)));
        *result = returned;
        return 0;
    }
}

static int call_function(struct function *function, const struct value *args, int count,
                         struct value *result)
{
    struct value foreign_args[count + 1], returned = {};
    bool takes_tensor_objects = function->object.takes_tensor_objects;
    for (int i = 0; i < count; i++) {
        foreign_args[i] = args[i];
        if (args[i].type < TYPE_OBJECT)
            continue;
        void *foreign = args[i].object->foreign;
        if (!foreign)
            return reject_builtin_argument(i);
        foreign_args[i] = convert_object(foreign);
        takes_tensor_objects |= args[i].object->takes_tensor_objects;
    }
    if (tvm.call(function->object.foreign, foreign_args, count, &returned) != 0)
        return ffi_fail_with_raised_error();
    int status = convert_result(returned, result);
    if (result->type >= TYPE_OBJECT) /* such as a module's function, or its time evaluator */
        result->object->takes_tensor_objects = takes_tensor_objects;
    return status;
}

struct function *ffi_find_function(const char *name)
{
    void *function = nullptr;
    tvm.get_global(&(struct span){name, strlen(name)}, &function);
    return function ? wrap_foreign(&operations, TYPE_FUNCTION, function, nullptr) : nullptr;
}

static const char *get_text(const struct value *value)
{
    return value->type == TYPE_TEXT           ? value->text
           : value->type == TYPE_SMALL_STRING ? value->small
           : value->type == TYPE_STRING
               ? ((const struct span *)get_object_body(value->pointer))->data
               : nullptr;
}

static int call_compiler(void *self, const struct value *args, int32_t count, struct value *result)
{
    const char *source = count > 0 ? get_text(args) : nullptr;
    const char *config = count > 1 ? get_text(&args[1]) : nullptr;
    AUTO_VALUE compiled = {};
    int status = source ? ((compiler *)self)(source, config, &compiled)
                        : fail("the source must be a string");
    if (status == 0 && compiled.type == TYPE_BYTES)
        return tvm.make_bytes(&(struct span){compiled.blob->data, compiled.blob->size}, result);
    if (status == 0) { /* one of TVM's own objects, whose reference moves to the caller */
        *result = convert_object(compiled.object->foreign);
        compiled.object->dispose = nullptr;
        return 0;
    }
    tvm.raise("RuntimeError", get_error_message());
    return -1;
}

void ffi_register_compiler(const char *name, compiler *compile)
{
    struct span span = {name, strlen(name)};
    void *function = nullptr;
    tvm.get_global(&span, &function);
    if (!function && tvm.create((void *)compile, call_compiler, nullptr, &function) == 0)
        tvm.set_global(&span, function, false);
    tvm.release(function);
}

static void dispose_managed_tensor(struct managed_tensor *tensor)
{
    object_release(tensor->owner);
    free(tensor);
}

/* Takes over a reference to `owner`. TVM fills in the strides. */
static struct managed_tensor *create_managed_tensor(const DLTensor *descriptor,
                                                    struct tensor *owner)
{
    size_t shape_size = (size_t)descriptor->ndim * sizeof(int64_t);
    struct managed_tensor *tensor = check_allocation(malloc(sizeof *tensor + shape_size));
    *tensor = (struct managed_tensor){1, 0, owner, dispose_managed_tensor, 0, *descriptor};
    tensor->descriptor.shape = tensor->shape;
    tensor->descriptor.strides = nullptr;
    if (shape_size > 0)
        memcpy(tensor->shape, descriptor->shape, shape_size);
    return tensor;
}

struct tensor *ffi_export_tensor(const DLTensor *descriptor, struct tensor *owner)
{
    struct managed_tensor *tensor =
        create_managed_tensor(descriptor, owner ? object_retain(owner) : nullptr);
    void *foreign;
    if (tvm.import_tensor(tensor, 0, false, &foreign) == 0)
        return wrap_foreign(&operations, TYPE_TENSOR, foreign, get_object_body(foreign));
    dispose_managed_tensor(tensor);
    ffi_fail_with_raised_error();
    return nullptr;
}

static int allocate_for_kernel(DLTensor *prototype, struct managed_tensor **tensor, void *context,
                               void (*raise)(void *, const char *, const char *))
{
    size_t size;
    struct tensor *owner =
        get_tensor_size(prototype, PACKS_NOTHING, &(size_t){0}, &size) < 0 ? nullptr
        : is_cpu(prototype->device) ? tensor_allocate_on_cpu(prototype, size, 0)
                                    : allocating_runtime->allocate_tensor(prototype, size, nullptr);
    if (!owner) {
        raise(context, "MemoryError", get_error_message());
        return -1;
    }
    *tensor = create_managed_tensor(prototype, owner);
    (*tensor)->descriptor.data = owner->descriptor.data;
    (*tensor)->descriptor.byte_offset = owner->descriptor.byte_offset;
    return 0;
}

void ffi_set_tensor_allocator(const struct runtime *runtime)
{
    allocating_runtime = runtime;
    if (tvm.set_allocator)
        tvm.set_allocator(allocate_for_kernel, true, nullptr);
}

void *ffi_get_current_stream(DLDevice device)
{
    return tvm.get_stream((int32_t)device.device_type, device.device_id);
}

enum packing ffi_detect_packing(const char *copy_function)
{
    uint8_t source_bits[8] = {[7] = 1}, target_bits[8] = {};
    DLTensor source = {source_bits, {kDLCPU, 0}, 1, {kDLUInt, 1, 1}, &(int64_t){8}, nullptr, 0},
             target = source;
    target.data = target_bits;
    AUTO_VALUE no_result = {};
    FFI_CALL(&no_result, copy_function, DESCRIPTOR_VALUE(&source), DESCRIPTOR_VALUE(&target));
    return operations.packing = target_bits[7] ? PACKS_ALL_BUT_UINT1 : PACKS_ALL;
}

int ffi_bind(void *library)
{
    if (!(tvm.get_global = dlsym(library, "TVMFFIFunctionGetGlobal")) ||
        !(tvm.call = dlsym(library, "TVMFFIFunctionCall")) ||
        !(tvm.release = dlsym(library, "TVMFFIObjectDecRef")) ||
        !(tvm.take_error = dlsym(library, "TVMFFIErrorMoveFromRaised")) ||
        !(tvm.get_stream = dlsym(library, "TVMFFIEnvGetStream")) ||
        !(tvm.create = dlsym(library, "TVMFFIFunctionCreate")) ||
        !(tvm.set_global = dlsym(library, "TVMFFIFunctionSetGlobal")) ||
        !(tvm.make_bytes = dlsym(library, "TVMFFIBytesFromByteArray")) ||
        !(tvm.import_tensor = dlsym(library, "TVMFFITensorFromDLPackVersioned")) ||
        !(tvm.raise = dlsym(library, "TVMFFIErrorSetRaisedFromCStr")))
        return fail("%s", dlerror());
    tvm.set_allocator = dlsym(library, "TVMFFIEnvSetDLPackManagedTensorAllocator");
    return 0;
}
