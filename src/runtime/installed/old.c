/* Implements struct runtime with the C interface of TVM 0.20 and older. */
#include "runtime/installed/old.h"

#include "base/error.h"
#include "runtime/builtin/builtin.h"
#include "runtime/builtin/host.h"
#include "runtime/installed/locate.h"
#include "runtime/installed/module_import.h"
#include "runtime/installed/old_api.h"

#include <dlfcn.h>

static struct module *load_file(const char *path)
{
    void *module = nullptr;
    return OLD(TVMModLoadFromFile, path, "", &module) < 0 ? nullptr : old_wrap_module(module);
}

static struct module *get_system_library(const char *prefix)
{
    struct value module = {};
    return OLD_CALL(&module, "runtime.SystemLib", TEXT_VALUE(prefix)) < 0 ? nullptr : module.module;
}

static struct module_importer importer = {ABI_LEGACY, load_file,
                                          .get_system_library = get_system_library};

/* Before 0.13 there is one system library, whatever prefix is asked for. */
static bool supports_prefixes()
{
    struct module *first = get_system_library("rpcstack_one_"),
                  *second = get_system_library("rpcstack_other_");
    bool are_distinct = first && second && first->object.foreign != second->object.foreign;
    object_release(first);
    object_release(second);
    return are_distinct;
}

static struct module *load_module(struct image *image, const char *path)
{
    return import_image(&importer, image, path);
}

static void dispose_memory(struct object *object)
{
    const DLTensor *descriptor = &((struct tensor *)object)->descriptor;
    (void)OLD(TVMDeviceFreeDataSpace, descriptor->device, descriptor->data);
}

static struct tensor *allocate_tensor(const DLTensor *descriptor, size_t size, const char *scope)
{
    DLTensor flat = {
        nullptr, descriptor->device, 1, {kDLUInt, 8, 1}, &(int64_t){(int64_t)MAX(size, 1)}};
    if (scope)
        flat = (DLTensor){nullptr, descriptor->device, descriptor->ndim, descriptor->dtype,
                          descriptor->shape};
    if (OLD(TVMDeviceAllocDataSpaceWithScope, flat.device, flat.ndim, flat.shape, flat.dtype, scope,
            &flat.data) < 0)
        return nullptr;
    struct tensor *tensor = tensor_new(&flat, size, dispose_memory);
    tensor->is_texture = scope && strstr(scope, "texture");
    return tensor;
}

static int control_device(enum device_operation operation, DLDevice device, void **stream)
{
    if (is_cpu(device))
        return builtin_runtime.control_device(operation, device, stream);
    int type = (int)device.device_type, id = device.device_id;
    AUTO_VALUE no_result = {};
    switch (operation) {
    case DEVICE_SELECT:
        return OLD_CALL(&no_result, "__tvm_set_device", INT_VALUE(type), INT_VALUE(id));
    case STREAM_CREATE:
        return OLD(TVMStreamCreate, type, id, stream);
    case STREAM_FREE:
        return OLD(TVMStreamFree, type, id, *stream);
    case STREAM_SELECT:
        return OLD(TVMSetStream, type, id, *stream);
    case STREAM_SYNC:
        return OLD(TVMSynchronize, type, id, *stream);
    default:
        return 0; /* the interface has no such query, and nullptr means the current stream */
    }
}

static int copy_tensor(const DLTensor *source, const DLTensor *target)
{
    if (OLD(TVMDeviceCopyDataFromTo, source, target, nullptr) < 0)
        return -1;
    return control_device(STREAM_SYNC, is_cpu(source->device) ? target->device : source->device,
                          &(void *){nullptr});
}

static int get_attribute(DLDevice device, const char *name, struct value *result)
{
    if (is_cpu(device))
        return builtin_runtime.get_attribute(device, name, result);
    return get_foreign_attribute(old_find_function, false, device, name, result);
}

const struct runtime *old_runtime_open(const char *directory)
{
    static const struct runtime runtime = {old_find_function, load_module,   allocate_tensor,
                                           copy_tensor,       get_attribute, control_device,
                                           PACKS_NOTHING};
    AUTO_FREE char *path = locate_runtime_library(directory);
    void *library = path ? dlopen(path, RTLD_LAZY | RTLD_GLOBAL) : nullptr;
    if (!library)
        return fail_null("%s", path ? dlerror() : "libtvm_runtime.so is missing");
    if (old_bind(library) < 0)
        return nullptr;
    host_forward_to(library);
    if (supports_prefixes())
        importer.register_symbol = dlsym(library, "TVMBackendRegisterSystemLibSymbol");
    return &runtime;
}
