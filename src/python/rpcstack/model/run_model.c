/*
 * Runs the model.so that lies beside this program, and prints its latency and outputs as JSON.
 *
 *     run_model [INPUT_FILE... [OUTPUT_FILE...]]
 *
 * Each file holds a tensor's elements, in row-major order. Without files, the inputs are zeros.
 * To build it again, in this directory:
 *
 *     cc run_model.c -Iinclude -L. -ltvm_ffi -ldl -Wl,-rpath,'$ORIGIN' -o run_model
 */
#include "model_info.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tvm/ffi/c_api.h>

enum { MAX_RUN_COUNT = 101, POOLED_ALLOCATOR = 2, PRINTED_VALUE_COUNT = 5 };

#define INTEGER(value) {.type_index = kTVMFFIInt, .v_int64 = (value)}
#define STRING(text) {.type_index = kTVMFFIRawStr, .v_c_str = (text)}
#define CALL(function, ...)                                                                        \
    call_function(function, (TVMFFIAny[]){__VA_ARGS__},                                            \
                  sizeof((TVMFFIAny[]){__VA_ARGS__}) / sizeof(TVMFFIAny))

static void exit_with_error(const char *subject, const char *cause)
{
    fprintf(stderr, "run_model: %s: %s\n", subject, cause);
    exit(EXIT_FAILURE);
}

static TVMFFIAny call_function(TVMFFIObjectHandle function, TVMFFIAny *arguments, int count)
{
    TVMFFIAny result = {.type_index = kTVMFFINone};
    if (TVMFFIFunctionCall(function, arguments, count, &result) != 0) {
        TVMFFIObjectHandle error;
        TVMFFIErrorMoveFromRaised(&error);
        const TVMFFIErrorCell *cell = (const void *)((const TVMFFIObject *)error + 1);
        exit_with_error(cell->kind.data, cell->message.data);
    }
    return result;
}

static TVMFFIObjectHandle get_global_function(const char *name)
{
    TVMFFIObjectHandle function;
    TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function);
    return function;
}

static TVMFFIObjectHandle get_function(TVMFFIAny module, const char *name)
{
    TVMFFIObjectHandle get = get_global_function("ffi.ModuleGetFunction");
    return CALL(get, module, STRING(name), {.type_index = kTVMFFIBool}).v_obj;
}

static TVMFFIAny load_virtual_machine(const char *directory)
{
    static const char *const libraries[] = {"libtvm_runtime.so", "libtvm_runtime_extra.so"};
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++)
        if (!dlopen(libraries[i], RTLD_NOW | RTLD_GLOBAL))
            exit_with_error(libraries[i], dlerror());
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/model.so", directory);
    TVMFFIAny module = CALL(get_global_function("ffi.ModuleLoadFromFile"), STRING(path));
    TVMFFIAny machine = call_function(get_function(module, "vm_load_executable"), NULL, 0);
    CALL(get_function(machine, "vm_initialization"), INTEGER(kDLCPU), INTEGER(0),
         INTEGER(POOLED_ALLOCATOR));
    return machine;
}

static size_t count_bytes(const DLTensor *tensor)
{
    size_t size = (tensor->dtype.bits + 7U) / 8;
    for (int axis = 0; axis < tensor->ndim; axis++)
        size *= (size_t)tensor->shape[axis];
    return size;
}

static void set_inputs(TVMFFIAny machine, char **paths)
{
    TVMFFIAny arguments[1 + INPUT_COUNT] = {STRING("main")};
    for (int i = 0; i < INPUT_COUNT; i++) {
        DLTensor *input = &model_inputs[i];
        size_t size = count_bytes(input);
        input->data = calloc(size + 1, 1);
        if (paths) {
            FILE *file = fopen(paths[i], "rb");
            if (!file || fread(input->data, 1, size + 1, file) != size)
                exit_with_error(paths[i], "the file is missing, or its size is not the input's");
            fclose(file);
        }
        arguments[1 + i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = input};
    }
    call_function(get_function(machine, "set_input"), arguments, 1 + INPUT_COUNT); /* copies */
}

static double get_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int compare_doubles(const void *first, const void *second)
{
    const double *a = first, *b = second;
    return (*a > *b) - (*a < *b);
}

/* Returns the median time of the runs of half a second, after one that allocates the memory. */
static double run_model(TVMFFIAny machine)
{
    TVMFFIObjectHandle invoke = get_function(machine, "invoke_stateful");
    CALL(invoke, STRING("main"));
    double samples[MAX_RUN_COUNT], deadline = get_seconds() + 0.5;
    size_t count = 0;
    do {
        double start_time = get_seconds();
        CALL(invoke, STRING("main"));
        samples[count++] = get_seconds() - start_time;
    } while (count < MAX_RUN_COUNT && get_seconds() < deadline);
    qsort(samples, count, sizeof *samples, compare_doubles);
    return samples[count / 2];
}

static void report_output(TVMFFIAny machine, int index, const char *path)
{
    TVMFFIAny arguments[] = {STRING("main"), INTEGER(index)};
    TVMFFIAny output = call_function(get_function(machine, "get_output"), arguments, 1 + IS_TUPLE);
    const DLTensor *tensor = (const void *)(output.v_obj + 1);
    const void *data = (const char *)tensor->data + tensor->byte_offset;
    size_t size = count_bytes(tensor);
    printf("%s\n  {\"shape\": [", index ? "," : "");
    for (int axis = 0; axis < tensor->ndim; axis++)
        printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    printf("], \"first_values\": \"");
    if (tensor->dtype.code == kDLFloat && tensor->dtype.bits == 32)
        for (size_t i = 0; i < PRINTED_VALUE_COUNT && i < size / sizeof(float); i++)
            printf("%s%g", i ? " " : "", (double)((const float *)data)[i]);
    printf("\"}");
    FILE *file = path ? fopen(path, "wb") : NULL;
    if (path && (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0))
        exit_with_error(path, "cannot write the file");
    TVMFFIObjectDecRef(output.v_obj);
}

int main(int argc, char **argv)
{
    int path_count = argc - 1;
    if (path_count != 0 && path_count != INPUT_COUNT && path_count != INPUT_COUNT + OUTPUT_COUNT) {
        fprintf(stderr, "usage: run_model [%d INPUT_FILEs [%d OUTPUT_FILEs]]\n", INPUT_COUNT,
                OUTPUT_COUNT);
        return 2;
    }
    setenv("TVM_NUM_THREADS", THREAD_COUNT, 0);
    TVMFFIAny machine = load_virtual_machine(dirname(argv[0]));
    set_inputs(machine, path_count ? argv + 1 : NULL);
    printf("{\"latency_seconds\": %.6g, \"outputs\": [", run_model(machine));
    for (int i = 0; i < OUTPUT_COUNT; i++)
        report_output(machine, i, path_count > INPUT_COUNT ? argv[1 + INPUT_COUNT + i] : NULL);
    puts("]}");
    return EXIT_SUCCESS;
}
