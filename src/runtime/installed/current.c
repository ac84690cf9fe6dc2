/* Implements struct runtime with TVM's global functions. */
#include "runtime/installed/current.h"

#include "base/error.h"
#include "runtime/builtin/builtin.h"
#include "runtime/builtin/host.h"
#include "runtime/installed/ffi.h"
#include "runtime/installed/locate.h"
#include "runtime/installed/module_import.h"
#include "runtime/installed/nvrtc.h"

#include <dlfcn.h>

/* What differs between TVM's runtime and its successor in the package tvm_tirx. */
static const struct runtime_interface {
    const char *allocate, *copy;
    const char *stream_functions[STREAM_SYNC + 1];
    bool names_attributes;
} interfaces[] = {
    {"runtime.TVMTensorAllocWithScope",
     "runtime.TVMTensorCopyFromTo",
     {[STREAM_CREATE] = "runtime.Device_StreamCreate",
      [STREAM_FREE] = "runtime.Device_StreamFree",
      [STREAM_SELECT] = "runtime.Device_SetStream",
      [STREAM_SYNC] = "runtime.Device_StreamSync"}},
    {"runtime.TensorAllocWithScope",
     "runtime.TensorCopyFromTo",
     {[STREAM_CREATE] = "runtime.DeviceStreamCreate",
      [STREAM_FREE] = "runtime.DeviceStreamFree",
      [STREAM_SELECT] = "runtime.DeviceSetStream",
      [STREAM_SYNC] = "runtime.DeviceStreamSync"},
     .names_attributes = true},
};

static struct {
    char *directory;
    const struct runtime_interface *interface;
    int (*set_device)(int type, int id); /* tvm_tirx has this in place of a global function */
    int (*register_symbol)(const char *name, void *address);
    bool back_ends_tried;
    char *back_end_errors;
} installed;

static void *open_globally(const char *path)
{
    void *library = dlopen(path, RTLD_LAZY | RTLD_GLOBAL);
    return library ? library : fail_null("%s", dlerror());
}

/* tvm_tirx passes a configuration, and expects the code and its format in an array. */
static int compile_cuda(const char *source, const char *config, struct value *result)
{
    AUTO_VALUE version = {}, cubin = {};
    if (get_foreign_attribute(ffi_find_function, installed.interface->names_attributes,
                              (DLDevice){kDLCUDA, 0}, "compute_version", &version) < 0)
        return fail("cannot get the GPU's compute capability: %s", get_error_message());
    if (nvrtc_compile(source, config,
                      version.type == TYPE_STRING ? version.blob->data : version.small,
                      installed.directory, &cubin) < 0)
        return -1;
    if (!config)
        return return_object(result, object_retain(cubin.object));
    struct span code = {cubin.blob->data, cubin.blob->size};
    return FFI_CALL(result, "ffi.Array", {TYPE_SPAN, .span = &code}, TEXT_VALUE("cubin"));
}

/* Back ends load GPU drivers, so they are loaded only in a worker, and on first use. */
static void load_back_ends()
{
    if (installed.back_ends_tried)
        return;
    installed.back_ends_tried = true;
    ffi_register_compiler("tvm_callback_cuda_compile", compile_cuda);
    AUTO_STRINGS paths = locate_back_ends(installed.directory);
    for (size_t i = 0; i < paths.count; i++) {
        if (open_globally(paths.items[i]))
            continue;
        AUTO_FREE char *previous_errors = installed.back_end_errors;
        installed.back_end_errors =
            format_string("%s\n%s did not load: %s", previous_errors ? previous_errors : "",
                          get_basename(paths.items[i]), get_error_message());
    }
}

/* A missing device or module loader is often caused by a back end whose driver is absent. */
static int append_back_end_errors(int status)
{
    if (status < 0 && installed.back_end_errors)
        return fail("%s%s", get_error_message(), installed.back_end_errors);
    return status;
}

static struct function *find_function(const char *name)
{
    struct function *function = ffi_find_function(name);
    if (function || skip_prefix(name, "tvm.rpc.server."))
        return function;
    load_back_ends();
    return ffi_find_function(name);
}

static struct module *make_module(const char *factory_name, const char *argument)
{
    struct value module = {};
    return append_back_end_errors(FFI_CALL(&module, factory_name, TEXT_VALUE(argument))) < 0
               ? nullptr
               : module.module;
}

static struct module *load_file(const char *path)
{
    return make_module("ffi.ModuleLoadFromFile", path);
}

static struct module *get_system_library(const char *prefix)
{
    return make_module("ffi.SystemLib", prefix);
}

static struct module *load_module(struct image *image, const char *path)
{
    if (!image || library_embeds_modules(image))
        load_back_ends();
    bool links_ffi = image && image->handle && dlsym(image->handle, "TVMFFIFunctionGetGlobal");
    struct module *module =
        import_image(&(struct module_importer){ABI_CURRENT, load_file, installed.register_symbol,
                                               get_system_library},
                     image, path);
    if (module && module->object.foreign)
        module->object.takes_tensor_objects = links_ffi;
    return module;
}

static struct tensor *allocate_tensor(const DLTensor *descriptor, size_t size, const char *scope)
{
    load_back_ends();
    int dimension_count = scope ? descriptor->ndim : 1;
    struct value extents[dimension_count + 1], tensor = {};
    for (int i = 0; i < dimension_count; i++)
        extents[i] = INT_VALUE(scope ? descriptor->shape[i] : (int64_t)MAX(size, 1));
    struct value dtype = {TYPE_DTYPE, .integer = 0};
    dtype.dtype = scope ? descriptor->dtype : (DLDataType){kDLUInt, 8, 1};
    AUTO_VALUE shape = {};
    if (call_foreign_global(ffi_find_function, "ffi.Shape", extents, dimension_count, &shape) < 0 ||
        append_back_end_errors(FFI_CALL(&tensor, installed.interface->allocate, shape, dtype,
                                        DEVICE_VALUE(descriptor->device),
                                        scope ? TEXT_VALUE(scope) : (struct value){})) < 0)
        return nullptr;
    tensor.tensor->is_texture = scope && strstr(scope, "texture");
    return tensor.tensor;
}

static int control_device(enum device_operation operation, DLDevice device, void **stream)
{
    if (is_cpu(device))
        return builtin_runtime.control_device(operation, device, stream);
    load_back_ends();
    const char *function = installed.interface->stream_functions[operation];
    AUTO_VALUE result = {};
    int status = 0;
    if (operation == DEVICE_SELECT && installed.set_device)
        status = installed.set_device((int)device.device_type, device.device_id)
                     ? ffi_fail_with_raised_error()
                     : 0;
    else if (operation == DEVICE_SELECT)
        status = FFI_CALL(&result, "__tvm_set_device", INT_VALUE(device.device_type),
                          INT_VALUE(device.device_id));
    else if (operation == STREAM_CREATE)
        status = FFI_CALL(&result, function, DEVICE_VALUE(device));
    else if (operation == STREAM_CURRENT)
        result = POINTER_VALUE(ffi_get_current_stream(device));
    else
        status = FFI_CALL(&result, function, DEVICE_VALUE(device), INT_VALUE((intptr_t)*stream));
    if (operation == STREAM_CREATE || operation == STREAM_CURRENT)
        *stream = result.pointer;
    return append_back_end_errors(status);
}

static int copy_tensor(const DLTensor *source, const DLTensor *target)
{
    AUTO_VALUE no_result = {};
    if (FFI_CALL(&no_result, installed.interface->copy, DESCRIPTOR_VALUE(source),
                 DESCRIPTOR_VALUE(target)) < 0)
        return -1;
    return control_device(STREAM_SYNC, is_cpu(source->device) ? target->device : source->device,
                          &(void *){nullptr});
}

static int get_attribute(DLDevice device, const char *name, struct value *result)
{
    load_back_ends();
    return append_back_end_errors(get_foreign_attribute(
        ffi_find_function, installed.interface->names_attributes, device, name, result));
}

static struct runtime installed_runtime = {find_function,
                                           load_module,
                                           allocate_tensor,
                                           copy_tensor,
                                           get_attribute,
                                           control_device,
                                           .open_back_ends = load_back_ends};

static struct function *find_ffi_or_builtin_function(const char *name)
{
    struct function *function = ffi_find_function(name);
    return function ? function : builtin_runtime.find_function(name);
}

/* tvm-ffi alone loads the kernels that link it. The built-in runtime provides the rest. */
static void use_builtin_devices()
{
    installed_runtime = builtin_runtime;
    installed_runtime.find_function = find_ffi_or_builtin_function;
    installed_runtime.load_module = load_module;
    installed.back_ends_tried = true;
}

static int open_ffi_library(const char *directory)
{
    AUTO_FREE char *ffi_path = locate_ffi_library(directory);
    void *ffi = ffi_path ? open_globally(ffi_path) : fail_null("libtvm_ffi.so is missing");
    if (!ffi || ffi_bind(ffi) < 0)
        return -1;
    host_forward_to(ffi);
    installed.register_symbol = dlsym(ffi, "TVMFFIEnvModRegisterSystemLibSymbol");
    return 0;
}

static int open_runtime_libraries(const char *directory)
{
    AUTO_FREE char *runtime_path = format_string("%s/libtvm_runtime.so", directory);
    AUTO_FREE char *extra_path = format_string("%s/libtvm_runtime_extra.so", directory);
    void *runtime = open_globally(runtime_path);
    if (!runtime)
        return -1;
    host_forward_to(runtime);
    open_globally(extra_path); /* optional; load_back_ends() retries and records any error */
    installed.set_device = dlsym(runtime, "TVMBackendSetDevice");
    for (size_t i = 0; i < COUNT(interfaces); i++) {
        AUTO_VALUE function = {};
        installed.interface = &interfaces[i];
        if (return_object(&function, ffi_find_function(interfaces[i].allocate)) == 0)
            return 0;
    }
    return fail("the runtime is older than TVM 0.22, or newer than this rpcstack supports");
}

const struct runtime *current_runtime_open(const char *directory)
{
    AUTO_FREE char *runtime_path = locate_runtime_library(directory);
    if (open_ffi_library(directory) < 0 || (runtime_path && open_runtime_libraries(directory) < 0))
        return nullptr;
    installed.directory = copy_string(directory);
    if (runtime_path)
        installed_runtime.packing = ffi_detect_packing(installed.interface->copy);
    else
        use_builtin_devices();
    ffi_set_tensor_allocator(&installed_runtime);
    return &installed_runtime;
}
