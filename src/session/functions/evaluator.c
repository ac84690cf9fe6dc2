/* runtime.RPCTimeEvaluator, with the same algorithm as TVM's. */
#include "base/error.h"
#include "session/crash.h"
#include "session/functions/functions.h"

#include <time.h>

#define EVALUATOR_NAME "runtime.RPCTimeEvaluator"

struct evaluator {
    struct function function;
    struct function *timed, *preprocess;
    const struct runtime *runtime;
    DLDevice device;
    int64_t number; /* only increases, and persists across calls */
    int64_t repeat, min_repeat_ms, zero_limit, cooldown_ms, repeats_to_cooldown, flush_bytes;
};

struct call_arguments {
    const struct value *args;
    int count;
    char *flush_buffers;
};

static int call_and_discard(struct function *function, const struct call_arguments *arguments)
{
    AUTO_VALUE ignored = {};
    return function_call(function, arguments->args, arguments->count, &ignored);
}

static int synchronize_device(const struct evaluator *evaluator)
{
    return is_cpu(evaluator->device) ? 0
                                     : evaluator->runtime->control_device(
                                           STREAM_SYNC, evaluator->device, &(void *){nullptr});
}

static int time_batch(const struct evaluator *evaluator, const struct call_arguments *arguments,
                      double *ms)
{
    if (arguments->flush_buffers) {
        size_t size = (size_t)evaluator->flush_bytes;
        memcpy(arguments->flush_buffers, arguments->flush_buffers + size, size);
        __asm__ volatile("" : : "r"(arguments->flush_buffers) : "memory"); /* keep the copy */
    }
    struct timespec start, end;
    if (synchronize_device(evaluator) < 0)
        return -1;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int64_t i = 0; i < evaluator->number; i++)
        if (call_and_discard(evaluator->timed, arguments) < 0)
            return -1;
    if (synchronize_device(evaluator) < 0)
        return -1;
    clock_gettime(CLOCK_MONOTONIC, &end);
    *ms = (double)(end.tv_sec - start.tv_sec) * 1e3 + (double)(end.tv_nsec - start.tv_nsec) / 1e6;
    return 0;
}

static int time_repeat(struct evaluator *evaluator, const struct call_arguments *arguments,
                       double *seconds)
{
    if (evaluator->preprocess && call_and_discard(evaluator->preprocess, arguments) < 0)
        return -1;
    double ms = 0, minimum_ms = (double)evaluator->min_repeat_ms;
    int64_t zero_count = 0;
    do {
        double number = (double)evaluator->number;
        if (ms > 0)
            evaluator->number =
                (int64_t)MIN(MAX(minimum_ms / (ms / number) + 1, number * 1.618), INT32_MAX);
        if (time_batch(evaluator, arguments, &ms) < 0)
            return -1;
        zero_count += ms == 0;
    } while (ms < minimum_ms && zero_count < evaluator->zero_limit);
    *seconds = ms / 1e3 / (double)evaluator->number;
    return 0;
}

static int run_evaluator(struct function *function, const struct value *args, int count,
                         struct value *result)
{
    struct evaluator *evaluator = (struct evaluator *)function;
    AUTO_FREE char *buffers =
        evaluator->flush_bytes ? calloc(2, (size_t)evaluator->flush_bytes) : nullptr;
    if (evaluator->flush_bytes && !buffers)
        return fail("cannot allocate the buffers for cache_flush_bytes: out of memory");
    struct call_arguments arguments = {args, count, buffers};
    AUTO_VALUE times = {};
    if (call_and_discard(evaluator->timed, &arguments) < 0 ||
        return_blob(&times, TYPE_BYTES, nullptr, (size_t)evaluator->repeat * sizeof(double)) < 0)
        return -1;
    for (int64_t i = 0; i < evaluator->repeat; i++) {
        double seconds;
        if (time_repeat(evaluator, &arguments, &seconds) < 0)
            return -1;
        memcpy(times.blob->data + (size_t)i * sizeof seconds, &seconds, sizeof seconds);
        int64_t pause_ms = evaluator->cooldown_ms;
        if (pause_ms > 0 && i % evaluator->repeats_to_cooldown == 0)
            nanosleep(&(struct timespec){pause_ms / 1000, pause_ms % 1000 * 1000000}, nullptr);
    }
    return return_object(result, object_retain(times.object));
}

static void dispose_evaluator(struct object *object)
{
    object_release(((struct evaluator *)object)->timed);
    object_release(((struct evaluator *)object)->preprocess);
}

/* Releases inserted parameters in the middle, so the argument count identifies the signature. */
static int read_parameters(struct evaluator *evaluator, const struct invocation *call)
{
    static const char *const signatures[] = {
        [8] = "Msiiiiis", [10] = "Msiiiiiiis", [11] = "Msiiiiiiiis", [12] = "Msiiiiiiiiis"};
    size_t count = (size_t)call->count;
    const char *signature = signatures[count < COUNT(signatures) && signatures[count] ? count : 12];
    if (check_arguments(EVALUATOR_NAME, signature, call->args, call->count) < 0)
        return -1;
    for (size_t i = 4; i < count - 1; i++)
        if (call->args[i].integer < 0 || call->args[i].integer > INT32_MAX)
            return fail("ValueError: argument %zu of " EVALUATOR_NAME " is negative or too large",
                        i);
    const struct value *next = call->args + 4;
    evaluator->number = next++->integer;
    evaluator->repeat = next++->integer;
    evaluator->min_repeat_ms = next++->integer;
    evaluator->zero_limit = count >= 11 ? next++->integer : INT32_MAX;
    evaluator->cooldown_ms = count >= 10 ? next++->integer : 0;
    evaluator->repeats_to_cooldown = count >= 10 ? next++->integer : 1;
    evaluator->flush_bytes = count >= 12 ? next->integer : 0;
    if ((uint64_t)evaluator->repeat > SIZE_MAX / 2 / sizeof(double))
        return fail("ValueError: repeat is too large for a 32-bit server");
    if (evaluator->number == 0 || (evaluator->cooldown_ms && !evaluator->repeats_to_cooldown))
        return fail("ValueError: number and repeats_to_cooldown must be at least 1");
    return 0;
}

static int find_functions(struct evaluator *evaluator, const struct invocation *call)
{
    const struct session *session = call->context;
    const char *name = call->args[1].text, *preprocess = call->args[call->count - 1].text;
    struct module *module = call->args[0].type ? call->args[0].module : nullptr;
    struct value found = {};
    if (module &&
        find_labeled_function(module, name, session->dialect == DIALECT_LEGACY, &found) < 0)
        return -1;
    if (!(evaluator->timed = module ? found.function : find_global_function(name)))
        return fail("Cannot find %s in the %s", name, module ? "module" : "global functions");
    evaluator->function.object.label = copy_string(module ? found.object->label : name);
    evaluator->function.is_from_module = module;
    evaluator->function.object.takes_tensor_objects = evaluator->timed->object.takes_tensor_objects;
    if (*preprocess && !(evaluator->preprocess = find_global_function(preprocess)))
        return fail("Cannot find %s in the global functions", preprocess);
    return 0;
}

/* Only the installed runtime can read the timer of a device other than the CPU. */
static int make_device_evaluator(struct function *factory, const struct invocation *call)
{
    if (function_call(factory, call->args, call->count, call->result) < 0)
        return -1;
    if (call->result->type != TYPE_FUNCTION)
        return 0;
    call->result->object->label = copy_string(call->args[1].text);
    call->result->function->is_from_module = call->args[0].type == TYPE_MODULE;
    return 0;
}

static int make_evaluator(const struct invocation *call)
{
    struct evaluator *evaluator = object_new(sizeof *evaluator, TYPE_FUNCTION, dispose_evaluator);
    AUTO_VALUE owner = {TYPE_FUNCTION, .function = &evaluator->function};
    evaluator->function.call = run_evaluator;
    if (read_parameters(evaluator, call) < 0)
        return -1;
    evaluator->runtime = ((const struct session *)call->context)->runtime;
    evaluator->device = (DLDevice){(DLDeviceType)call->args[2].integer, (int)call->args[3].integer};
    if (synchronize_device(evaluator) < 0)
        return -1;
    if (!is_cpu(evaluator->device)) {
        AUTO_VALUE factory = {};
        if (return_object(&factory, evaluator->runtime->find_function(EVALUATOR_NAME)) == 0)
            return make_device_evaluator(factory.function, call);
        /* tvm_tirx has no evaluator, so use the host's clock, like TVM's default timer. */
        if (evaluator->flush_bytes)
            return fail("ValueError: cache_flush_bytes on a device needs a TVM with RPC support");
    }
    return find_functions(evaluator, call) < 0
               ? -1
               : return_object(call->result, object_retain(owner.object));
}

const struct native evaluator_functions[] = {
    {EVALUATOR_NAME, "|.*", make_evaluator},
    {},
};
