/* One handler for each request code. */
#include "session/requests.h"

#include "base/error.h"
#include "os/socket.h"
#include "runtime/builtin/builtin.h"
#include "session/crash.h"
#include "session/transfer.h"
#include "session/values.h"

#include <search.h>
#include <stdio.h>

constexpr uint64_t BULK_PACKET_MAX = (uint64_t)1 << 38;
constexpr size_t SMALL_PACKET_MAX = MIB(1);

/* A session on a device with a failed driver still ends normally, so report each call's status. */
static void record_run_status(struct shared_state *shared, int status)
{
    atomic_store_explicit(status < 0 ? &shared->has_failed_to_run : &shared->has_run, true,
                          memory_order_relaxed);
    if (status < 0)
        snprintf(shared->last_error, sizeof shared->last_error, "%s", get_error_message());
}

/* The server copies a kernel's output to the log, where it should precede the client's own. */
static void wait_for_output_drain()
{
    for (int attempt = 0; attempt < 100 && get_readable_size(STDERR_FILENO) > 0; attempt++)
        usleep(50);
}

/* Returns a new reference. */
static struct function *resolve_function(struct session *session, uint64_t handle)
{
    const struct native *native = find_by_static_handle(session->function_tables, handle);
    struct function *function = native ? native_new(native, session, (struct value){})
                                       : handle_get(&session->handles, handle, TYPE_FUNCTION);
    if (native)
        function->object.label = copy_string(native->name);
    else if (function)
        object_retain(function);
    return function;
}

static int call_function(struct session *session)
{
    uint64_t handle;
    AUTO_VALUE callee = {}, result = {};
    if (packet_read(&session->connection.reader, &handle, sizeof handle) < 0 ||
        return_object(&callee, resolve_function(session, handle)) < 0)
        return -1;
    const struct native *native = get_native(callee.function);
    bool is_streamed = native && native->streams_last_argument;
    struct sequence args;
    if (read_arguments(session, is_streamed ? ARGUMENTS_LAST_STREAMED : ARGUMENTS_PLAIN, &args) < 0)
        return -1;
    record_running_function(session->shared, callee.function);
    int status = call_with_arguments(callee.function, &args, &result);
    record_running_function(session->shared, nullptr);
    wait_for_output_drain();
    if (callee.function->is_from_module)
        record_run_status(session->shared, status);
    return status < 0 ? -1 : reply_with_result(session, result, &args);
}

/* A client reports only the name of a missing function. For these, fail with the remedy too. */
static int explain_missing_function(const struct session *session, const char *name)
{
    static const char *const executors[] = {"tvm.graph_executor", "tvm.aot_executor",
                                            "tvm.pipeline_executor"};
    for (size_t i = 0; i < COUNT(executors) && session->runtime == &builtin_runtime; i++)
        if (skip_prefix(name, executors[i]))
            return fail("%s asks for %s, but rpcstack's built-in runtime runs only CPU kernels; %s",
                        describe_client(), name, get_runtime_advice());
    return reject_python_function(name);
}

static int get_global(struct session *session, const struct value *args, struct value *result)
{
    struct function *function = find_global_function(args[0].text);
    if (!function && explain_missing_function(session, args[0].text) < 0)
        return -1;
    if (function)
        function->object.label = copy_string(args[0].text);
    *result = HANDLE_VALUE(function ? handle_add(&session->handles, function) : 0);
    object_release(function);
    return 0;
}

static int free_handle(struct session *session, const struct value *args, struct value *)
{
    uint64_t handle = (uint64_t)args[0].integer;
    return !handle || find_by_static_handle(session->function_tables, handle)
               ? 0
               : handle_remove(&session->handles, handle, TYPE_OBJECT);
}

static int free_data(struct session *session, const struct value *args, struct value *)
{
    uint64_t handle = (uint64_t)args[1].integer;
    return handle ? handle_remove(&session->handles, handle, TYPE_TENSOR) : 0;
}

static int get_attribute(struct session *session, const struct value *args, struct value *result)
{
    bool is_named = session->version->names_attributes;
    if (check_arguments("GetAttr", is_named ? "ds" : "di", args, 2) < 0)
        return -1;
    const char *name = is_named ? args[1].text : get_attribute_name(args[1].integer);
    if (!name)
        return 0; /* TVM returns None for an unknown attribute */
    if (session->runtime->get_attribute(args[0].device, name, result) < 0)
        return -1;
    if (string_equal(name, "exist"))
        *result = is_named ? BOOL_VALUE(result->integer != 0) : INT_VALUE(result->integer);

    return 0;
}

static int allocate_tensor(struct session *session, const DLTensor *descriptor, size_t size,
                           size_t alignment, const char *scope, struct value *result)
{
    if (scope && (!*scope || string_equal(scope, "global")))
        scope = nullptr;
    if (scope && is_cpu(descriptor->device))
        return fail("the CPU has no memory scope '%s'", scope);
    struct tensor *tensor = is_cpu(descriptor->device)
                                ? tensor_allocate_on_cpu(descriptor, size, alignment)
                                : session->runtime->allocate_tensor(descriptor, size, scope);
    if (!tensor && !is_cpu(descriptor->device))
        record_run_status(session->shared, -1);
    if (!tensor)
        return -1;
    tensor->is_allocated_as_uint1 = is_uint1(descriptor->dtype);
    *result = HANDLE_VALUE(handle_add(&session->handles, tensor));
    object_release(tensor);
    return 0;
}

static int allocate_data(struct session *session, const struct value *args, struct value *result)
{
    int64_t size = args[1].integer, alignment = args[2].integer;
    if (size < 0 || (uint64_t)size > SIZE_MAX / 2)
        return fail("cannot allocate %jd bytes", (intmax_t)size);
    if (alignment < 0 || alignment > (int64_t)MIB(1024) || (alignment & (alignment - 1)))
        return fail("an alignment of %jd is not a power of two up to 1 GiB", (intmax_t)alignment);
    DLTensor bytes = {
        .device = args[0].device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
    return allocate_tensor(session, &bytes, (size_t)size, (size_t)alignment, nullptr, result);
}

static int allocate_with_scope(struct session *session, const struct value *args,
                               struct value *result)
{
    /* Some releases do not pack sub-byte types, so allocate at least a byte for each element. */
    const struct tensor_view *view = get_tensor_view(&args[0]);
    size_t size = view->element_count * ((view->descriptor.dtype.bits + 7U) / 8);
    return allocate_tensor(session, &view->descriptor, size, 0,
                           args[1].type ? args[1].text : nullptr, result);
}

static int compare_addresses(const void *a, const void *b)
{
    return (a > b) - (a < b);
}

/* The runtime dereferences a stream, so accept only those that the client was given. */
static int control_device(struct session *session, enum device_operation operation, DLDevice device,
                          void **stream)
{
    if (*stream && !is_cpu(device) && !tfind(*stream, &session->streams, compare_addresses))
        return fail("there is no stream %p", *stream);
    int status = session->runtime->control_device(operation, device, stream);
    if (operation == STREAM_FREE)
        tdelete(*stream, &session->streams, compare_addresses);
    if (*stream && (operation == STREAM_CREATE || operation == STREAM_CURRENT) && status == 0)
        check_allocation(tsearch(*stream, &session->streams, compare_addresses));
    return status;
}

static int copy_among_remote(struct session *session, const struct value *args, struct value *)
{
    const struct tensor_view *source = get_tensor_view(&args[0]),
                             *target = get_tensor_view(&args[1]);
    DLDevice source_device = source->descriptor.device, target_device = target->descriptor.device;
    if (source->byte_count != target->byte_count)
        return fail("cannot copy a tensor of %zu bytes to one of %zu", source->byte_count,
                    target->byte_count);
    if (!is_cpu(source_device) && !is_cpu(target_device) &&
        source_device.device_type != target_device.device_type)
        return fail("cannot copy directly between two types of device, %d and %d",
                    (int)source_device.device_type, (int)target_device.device_type);
    /* Runtimes copy on their default stream, so synchronize the requested stream first. */
    void *stream = args[2].pointer;
    if (stream && control_device(session, STREAM_SYNC,
                                 is_cpu(source_device) ? target_device : source_device, &stream))
        return -1;
    return transfer_among(session, source, target);
}

/* The requests whose body is one sequence, and whose reply is one value. */
static const struct simple_request {
    const char *name, *signature;
    int (*handler)(struct session *session, const struct value *args, struct value *result);
    enum device_operation operation; /* if there is no handler */
} simple_requests[] = {
    [CODE_GET_GLOBAL] = {"GetGlobalFunc", "s", get_global},
    [CODE_FREE_HANDLE] = {"FreeHandle", "P|i", free_handle},
    [CODE_SET_DEVICE] = {"SetDevice", "d", .operation = DEVICE_SELECT},
    [CODE_GET_ATTRIBUTE] = {"GetAttr", "d.", get_attribute},
    [CODE_ALLOCATE] = {"AllocData", "diiy", allocate_data},
    [CODE_FREE_DATA] = {"FreeData", "dP", free_data},
    [CODE_STREAM_SYNC] = {"StreamSync", "dP", .operation = STREAM_SYNC},
    [CODE_COPY_AMONG_REMOTE] = {"CopyAmongRemote", "ttP", copy_among_remote},
    [CODE_ALLOCATE_WITH_SCOPE] = {"AllocDataWithScope", "tS", allocate_with_scope},
    [CODE_CREATE_STREAM] = {"CreateStream", "d", .operation = STREAM_CREATE},
    [CODE_FREE_STREAM] = {"FreeStream", "dP", .operation = STREAM_FREE},
    [CODE_SET_STREAM] = {"SetStream", "dP", .operation = STREAM_SELECT},
    [CODE_CURRENT_STREAM] = {"GetCurrentStream", "d", .operation = STREAM_CURRENT},
};

static int handle_device_operation(struct session *session, enum device_operation operation,
                                   const struct sequence *args, struct value *result)
{
    void *stream = args->count > 1 ? args->values[1].pointer : nullptr;
    if (control_device(session, operation, args->values[0].device, &stream) < 0)
        return -1;
    if (operation == STREAM_CREATE || operation == STREAM_CURRENT)
        *result = POINTER_VALUE(stream);
    else if (session->dialect == DIALECT_UNKNOWN)
        *result = FLOAT_VALUE(0); /* decodes as a null pointer in the legacy dialect */
    return 0;
}

static int handle_simple_request(struct session *session, int32_t code)
{
    const struct simple_request *request = &simple_requests[code];
    enum argument_mode mode =
        code == CODE_ALLOCATE_WITH_SCOPE ? ARGUMENTS_UNALLOCATED_TENSORS : ARGUMENTS_PLAIN;
    struct sequence args;
    AUTO_VALUE result = {};
    if (read_arguments(session, mode, &args) < 0 ||
        check_arguments(request->name, request->signature, args.values, args.count) < 0)
        return -1;
    int status = request->handler
                     ? request->handler(session, args.values, &result)
                     : handle_device_operation(session, request->operation, &args, &result);
    return status < 0 ? -1 : reply_with_value(session, result);
}

int check_request_size(int32_t code, uint64_t size)
{
    uint64_t limit = code == CODE_CALL || code == CODE_COPY_TO_REMOTE ? BULK_PACKET_MAX
                     : code == CODE_INIT_SERVER                       ? MIB(256)
                                                                      : SMALL_PACKET_MAX;
    if (size > limit)
        return fail("a packet of %ju bytes is over the limit of %ju", (uintmax_t)size,
                    (uintmax_t)limit);
    return 0;
}

int handle_request(struct session *session, int32_t code)
{
    if (code == CODE_CALL)
        return call_function(session);
    if (code == CODE_COPY_TO_REMOTE)
        return transfer_receive(session) < 0 ? -1 : reply_with_value(session, (struct value){});
    if (code == CODE_COPY_FROM_REMOTE)
        return transfer_send(session);
    if (code < CODE_GET_GLOBAL || code >= (int32_t)COUNT(simple_requests))
        return fail("there is no request with code %d", code);
    return handle_simple_request(session, code);
}
