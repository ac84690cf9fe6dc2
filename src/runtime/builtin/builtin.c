/* The built-in runtime's table of operations. */
#include "runtime/builtin/builtin.h"

#include "base/error.h"
#include "base/text.h"
#include "runtime/builtin/host.h"
#include "runtime/builtin/library.h"
#include "runtime/builtin/linking.h"
#include "runtime/builtin/pool.h"
#include "runtime/registry.h"

static int get_system_library(const struct invocation *call)
{
    return return_object(call->result,
                         library_create_system_module(call->count ? call->args[0].text : ""));
}

/* A client cannot send an array, so it creates one here. Only arrays of CPUs are supported. */
struct cpu_array {
    struct object object;
    struct cpu_list cpus;
};

static void dispose_cpu_array(struct object *)
{
}

static int make_cpu_array(const struct invocation *call)
{
    struct cpu_array *array = object_new(sizeof *array, TYPE_OBJECT, dispose_cpu_array);
    AUTO_VALUE owner = {TYPE_OBJECT, .object = &array->object};
    for (int i = 0; i < call->count; i++) {
        long long id;
        if (i == CPUS_MAX || call->args[i].type != TYPE_TEXT ||
            parse_integer(call->args[i].text, 0, CPUS_MAX - 1, &id) < 0)
            return fail("the built-in runtime's arrays hold only the numbers of CPUs, as strings; "
                        "others need --runtime DIR");
        array->cpus.ids[array->cpus.count++] = (int)id;
    }
    return return_object(call->result, object_retain(array));
}

static int configure_threads(const struct invocation *call)
{
    static const struct cpu_list no_cpus;
    const struct value *args = call->args;
    if (call->count <= 2)
        return pool_configure(args[0].integer, args[1].integer, &no_cpus);
    if (args[2].type != TYPE_OBJECT || args[2].object->dispose != dispose_cpu_array)
        return fail("TypeError: the list of CPUs must be made by this session's ffi.Array");
    return pool_configure(args[0].integer, args[1].integer,
                          &((struct cpu_array *)args[2].object)->cpus);
}

static int get_thread_count(const struct invocation *call)
{
    *call->result = INT_VALUE(pool_get_size());
    return 0;
}

static struct function *find_function(const char *name)
{
    static const struct native functions[] = {
        {"ffi.SystemLib", "|s", get_system_library},
        {"runtime.SystemLib", "|s", get_system_library},
        {"runtime.config_threadpool", "ii|.", configure_threads},
        {"ffi.Array", "|.*", make_cpu_array},
        {"runtime.Array", "|.*", make_cpu_array},
        {"runtime.NumThreads", "", get_thread_count},
        {},
    };
    const struct native *native = native_find(functions, name);
    return native ? native_new(native, nullptr, (struct value){}) : nullptr;
}

static struct module *load_module(struct image *image, const char *path)
{
    if (!image && !(image = open_library(path, false)))
        return nullptr;
    return host_create_module(image);
}

static int reject_device(DLDevice device)
{
    return fail("%s asks for device type %d, but rpcstack's built-in runtime has only the CPU; %s",
                describe_client(), (int)device.device_type, get_runtime_advice());
}

static struct tensor *allocate_tensor(const DLTensor *descriptor, size_t, const char *)
{
    reject_device(descriptor->device);
    return nullptr;
}

static int copy_tensor(const DLTensor *source, const DLTensor *target)
{
    return reject_device(is_cpu(source->device) ? target->device : source->device);
}

static int get_attribute(DLDevice device, const char *name, struct value *result)
{
    if (string_equal(name, "exist"))
        *result = INT_VALUE(is_cpu(device));
    else if (!is_cpu(device))
        return reject_device(device);
    else if (string_equal(name, "total_global_memory"))
        *result = INT_VALUE((int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    return 0;
}

static int control_device(enum device_operation, DLDevice device, void **stream)
{
    if (!is_cpu(device))
        return reject_device(device);
    return *stream ? fail("the CPU has only the default stream") : 0;
}

const struct runtime builtin_runtime = {find_function, load_module,   allocate_tensor,
                                        copy_tensor,   get_attribute, control_device};
