/* Finds, calls and times functions on the device. */
#include "base/error.h"
#include "client/remote/object.h"

#include <math.h>

enum { SAMPLE_COUNT_MAX = 1000000, ZERO_TIME_LIMIT = 100 };
constexpr double SAMPLE_SECONDS_MAX = 86400;

static_assert(RPCSTACK_DEVICE == (int)TYPE_DEVICE && RPCSTACK_MODULE == (int)TYPE_MODULE);

int rpcstack_session_find_function(rpcstack_session *session, rpcstack_object *module,
                                   const char *name, rpcstack_object **function)
{
    *function = nullptr;
    if (check_session(session) < 0 || (module && check_object(module, TYPE_MODULE) < 0))
        return -1;
    if (module && module->session != session)
        return fail("the module belongs to another session");
    uint64_t handle;
    if ((module
             ? session_client_find_module_function(&session->client, module->handle, name, &handle)
             : session_client_find_function(&session->client, name, &handle)) < 0)
        return -1;
    if (!handle) {
        set_error("the %s has no function %s", module ? "module" : "server", name);
        return 0;
    }
    rpcstack_object *object = create_object(session, TYPE_FUNCTION, handle, nullptr);
    if (!object || !(object->name = strdup(name))) {
        rpcstack_object_release(object);
        return fail_out_of_memory();
    }
    if ((object->module = module))
        module->reference_count++;
    *function = object;
    return 1;
}

/* `span` is the storage for bytes. */
static int convert_argument(const rpcstack_session *session, const rpcstack_value *argument,
                            struct value *value, struct span *span)
{
    switch (argument->type) {
    case RPCSTACK_NONE ... RPCSTACK_DEVICE:
        *value = (struct value){argument->type, .integer = argument->integer};
        return 0;
    case RPCSTACK_STRING:
        *value = TEXT_VALUE(argument->string);
        return argument->string ? 0 : fail("is a NULL string");
    case RPCSTACK_BYTES:
        *span = (struct span){argument->bytes.data, argument->bytes.size};
        *value = (struct value){TYPE_SPAN, .span = span};
        return 0;
    case RPCSTACK_OBJECT ... RPCSTACK_MODULE:
        rpcstack_object *object = argument->object;
        if (!object || object->session != session)
            return fail(object ? "belongs to another session" : "is a NULL object");
        *value = object->type == TYPE_TENSOR
                     ? DESCRIPTOR_VALUE(&object->tensor)
                     : (struct value){(int32_t)object->type, .integer = (int64_t)object->handle};
        return 0;
    default:
        return fail("has the unknown type %d", argument->type);
    }
}

static int convert_result(rpcstack_session *session, const struct session_reply *reply,
                          rpcstack_value *result)
{
    const struct value *value = &reply->value;
    *result = (rpcstack_value){value->type, .integer = value->integer};
    if (value->type == TYPE_SPAN)
        result->bytes = (rpcstack_bytes){value->span->data, value->span->size};
    if (value->type != TYPE_DESCRIPTOR && value->type < TYPE_OBJECT)
        return 0;
    bool is_tensor = value->type == TYPE_DESCRIPTOR;
    result->type = is_tensor ? TYPE_TENSOR : value->type;
    result->object = create_object(session, (enum type)result->type,
                                   is_tensor ? reply->owner_handle : (uint64_t)value->integer,
                                   is_tensor ? value->remote_tensor : nullptr);
    return result->object ? 0 : -1;
}

static int check_call(const rpcstack_object *function, int count)
{
    if (count < 0 || count > ARGUMENTS_MAX)
        return fail("%d arguments are outside the limit of %d", count, ARGUMENTS_MAX);
    return check_object(function, TYPE_FUNCTION);
}

int rpcstack_function_call(rpcstack_object *function, const rpcstack_value *arguments, int count,
                           rpcstack_value *result)
{
    if (check_call(function, count) < 0)
        return -1;
    rpcstack_session *session = function->session;
    struct value values[count + 1];
    struct span spans[count + 1];
    for (int i = 0; i < count; i++)
        if (convert_argument(session, &arguments[i], &values[i], &spans[i]) < 0)
            return fail("argument %d %s", i, get_error_message());
    struct session_reply reply;
    rpcstack_value ignored = {};
    if (session_client_send_call(&session->client, function->handle, values, count) < 0 ||
        session_client_wait_for_reply(&session->client, &reply) < 0 ||
        convert_result(session, &reply, result ? result : &ignored) < 0)
        return -1;
    if (ignored.type >= RPCSTACK_OBJECT)
        rpcstack_object_release(ignored.object);
    return 0;
}

/* The device of the first tensor that is not on the CPU, or else the CPU. */
static DLDevice infer_device(const rpcstack_value *arguments, int count)
{
    for (int i = 0; i < count; i++) {
        const rpcstack_object *object =
            arguments[i].type >= RPCSTACK_OBJECT ? arguments[i].object : nullptr;
        if (object && object->type == TYPE_TENSOR && !is_cpu(object->tensor.descriptor.device))
            return object->tensor.descriptor.device;
    }
    return (DLDevice){kDLCPU, 0};
}

static rpcstack_object *create_evaluator(const rpcstack_object *function, DLDevice device,
                                         const rpcstack_benchmark_options *options)
{
    struct value module = {}, result;
    if (function->module)
        module = (struct value){TYPE_MODULE, .integer = (int64_t)function->module->handle};
    struct value arguments[] = {
        module,
        TEXT_VALUE(function->name),
        INT_VALUE(device.device_type),
        INT_VALUE(device.device_id),
        INT_VALUE(1), /* number */
        INT_VALUE(options->sample_count),
        INT_VALUE((int64_t)ceil(options->min_sample_seconds * 1e3)),
        INT_VALUE(ZERO_TIME_LIMIT),
        INT_VALUE(0),   /* cooldown_interval_ms */
        INT_VALUE(1),   /* repeats_to_cooldown */
        INT_VALUE(0),   /* cache_flush_bytes */
        TEXT_VALUE(""), /* f_preproc */
    };
    if (session_client_call_global(&function->session->client, "runtime.RPCTimeEvaluator",
                                   arguments, COUNT(arguments), &result) < 0)
        return nullptr;
    if (result.type != TYPE_FUNCTION)
        return fail_null("the server returned a value of type %d in place of a timer", result.type);
    return create_object(function->session, TYPE_FUNCTION, (uint64_t)result.integer, nullptr);
}

static int run_evaluator(rpcstack_object *evaluator, const rpcstack_value *arguments, int count,
                         int sample_count, double *samples)
{
    rpcstack_value result;
    if (rpcstack_function_call(evaluator, arguments, count, &result) < 0)
        return -1;
    if (result.type != RPCSTACK_BYTES || result.bytes.size != (size_t)sample_count * sizeof(double))
        return fail("the server's timer did not return %d samples", sample_count);
    memcpy(samples, result.bytes.data, result.bytes.size);
    return 0;
}

int rpcstack_function_benchmark(rpcstack_object *function, const rpcstack_value *arguments,
                                int count, const rpcstack_benchmark_options *options,
                                double *samples)
{
    if (check_call(function, count) < 0)
        return -1;
    if (!function->name)
        return fail("a server can time only a function that was looked up by name");
    if (options->sample_count < 1 || options->sample_count > SAMPLE_COUNT_MAX)
        return fail("sample_count must be from 1 to %d", SAMPLE_COUNT_MAX);
    if (!(options->min_sample_seconds >= 0 && options->min_sample_seconds <= SAMPLE_SECONDS_MAX))
        return fail("min_sample_seconds must be from 0 to %g", SAMPLE_SECONDS_MAX);
    DLDevice device =
        options->device.device_type ? options->device : infer_device(arguments, count);
    rpcstack_object *evaluator = create_evaluator(function, device, options);
    if (!evaluator)
        return -1;
    int status = run_evaluator(evaluator, arguments, count, options->sample_count, samples);
    rpcstack_object_release(evaluator);
    return status;
}
