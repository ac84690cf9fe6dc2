/* The functions that compiled kernels call back. */
#include "runtime/builtin/host.h"

#include "base/error.h"
#include "runtime/builtin/library.h"
#include "runtime/builtin/pool.h"
#include "runtime/builtin/workspace.h"
#include "runtime/legacy.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

static void raise_error(const char *kind, const char *message)
{
    set_error("%s: %s", kind, message);
}

static void raise_error_in_parts(const char *kind, const char **parts, int32_t count)
{
    raise_error(kind, "");
    for (int32_t i = 0; i < count; i++)
        set_error("%s%s", get_error_message(), parts[i] ? parts[i] : "");
}

static void raise_legacy_error(const char *message)
{
    set_error("%s", message);
}

static int call_function(struct function *function, struct value *args, int32_t count,
                         struct value *result)
{
    *result = (struct value){};
    if (function_call(function, args, count, result) < 0)
        return -1;
    if (result->type < TYPE_OBJECT)
        return 0;
    value_clear(result);
    return fail("the built-in runtime cannot return an object to a kernel; use --runtime DIR");
}

static int initialize_once(void **cell, int (*initialize)(void **))
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static thread_local int depth; /* one initializer may call another */
    if (depth++ == 0)
        pthread_mutex_lock(&lock);
    void *handle = *cell;
    int status = handle ? 0 : initialize(&handle);
    if (status == 0)
        __atomic_store_n(cell, handle, __ATOMIC_RELEASE);
    if (--depth == 0)
        pthread_mutex_unlock(&lock);
    return status;
}

/* A system library is loaded before the client's runtime is selected, so register it with both. */
static int (*installed_registries[2])(const char *name, void *address);

static int register_in_both(const char *name, void *address, bool legacy)
{
    library_register_system_symbol(name, address, legacy);
    return installed_registries[legacy] ? installed_registries[legacy](name, address) : 0;
}

static int register_symbol(const char *name, void *address)
{
    return register_in_both(name, address, false);
}

static int register_legacy_symbol(const char *name, void *address)
{
    return register_in_both(name, address, true);
}

/* Result type, TVM's name, the built-in function, parameters, arguments. */
#define HOST_FUNCTIONS(X)                                                                          \
    X(void, TVMFFIErrorSetRaisedFromCStr, raise_error, (const char *a, const char *b), (a, b))     \
    X(void, TVMFFIErrorSetRaisedFromCStrParts, raise_error_in_parts,                               \
      (const char *a, const char **b, int32_t c), (a, b, c))                                       \
    X(void, TVMAPISetLastError, raise_legacy_error, (const char *a), (a))                          \
    X(void *, TVMBackendAllocWorkspace, workspace_allocate,                                        \
      (int a, int b, uint64_t c, int d, int e), (a, b, c, d, e))                                   \
    X(int, TVMBackendFreeWorkspace, workspace_free, (int a, int b, void *c), (a, b, c))            \
    X(int, TVMBackendParallelLaunch, pool_launch, (parallel_task * a, void *b, int c), (a, b, c))  \
    X(int, TVMBackendParallelBarrier, pool_wait_at_barrier, (int a, struct parallel_group *b),     \
      (a, b))                                                                                      \
    X(int, TVMFFIFunctionCall, call_function,                                                      \
      (struct function * a, struct value * b, int32_t c, struct value *d), (a, b, c, d))           \
    X(int, TVMFuncCall, legacy_call_function,                                                      \
      (struct function * a, union legacy_value * b, int *c, int d, union legacy_value *e, int *f), \
      (a, b, c, d, e, f))                                                                          \
    X(int, TVMBackendGetFuncFromEnv, library_find_function, (void *a, const char *b, void **c),    \
      (a, b, c))                                                                                   \
    X(int, TVMFFIEnvModLookupFromImports, library_find_function,                                   \
      (void *a, const char *b, void **c), (a, b, c))                                               \
    X(int, TVMFFIHandleInitOnce, initialize_once, (void **a, int (*b)(void **)), (a, b))           \
    X(int, TVMFFIEnvModRegisterSystemLibSymbol, register_symbol, (const char *a, void *b), (a, b)) \
    X(int, TVMBackendRegisterSystemLibSymbol, register_legacy_symbol, (const char *a, void *b),    \
      (a, b))

#define EXPORT __attribute__((visibility("default")))

// NOLINTBEGIN(bugprone-macro-parentheses)
#define DEFINE(result, name, builtin_function, parameters, arguments)                              \
    static result(*target_of_##name) parameters = builtin_function;                                \
    EXPORT result name parameters;                                                                 \
    result name parameters                                                                         \
    {                                                                                              \
        return target_of_##name arguments;                                                         \
    }
// NOLINTEND(bugprone-macro-parentheses)
HOST_FUNCTIONS(DEFINE)

#define DESCRIBE(result, name, builtin_function, parameters, arguments)                            \
    {"__" #name, (void *)(name), (void *)(builtin_function), (void **)&target_of_##name},
static const struct host_function {
    const char *slot; /* the function's name after two underscores */
    void *exported, *builtin;
    void **target;
} host_functions[] = {HOST_FUNCTIONS(DESCRIBE)};

struct module *host_create_module(struct image *image)
{
    struct module *module = library_create_module(image);
    for (size_t i = 0; module && i < COUNT(host_functions); i++) {
        void **slot = image_find_symbol(image, host_functions[i].slot);
        if (slot)
            *slot = host_functions[i].builtin;
    }
    return module;
}

void host_fill_empty_slots(const struct image *image)
{
    for (size_t i = 0; i < COUNT(host_functions); i++) {
        void **slot = image_find_symbol(image, host_functions[i].slot);
        if (slot && !*slot)
            *slot = *host_functions[i].target;
    }
}

void *host_find_function(const char *name)
{
    for (size_t i = 0; i < COUNT(host_functions); i++)
        if (string_equal(host_functions[i].slot + 2, name))
            return host_functions[i].exported;
    return nullptr;
}

void host_forward_to(void *library)
{
    for (const struct host_function *entry = host_functions;
         entry < host_functions + COUNT(host_functions); entry++) {
        void *installed_function = dlsym(library, entry->slot + 2);
        if (installed_function && ends_with(entry->slot, "RegisterSystemLibSymbol"))
            installed_registries[entry->builtin == register_legacy_symbol] = installed_function;
        else if (installed_function)
            *entry->target = installed_function;
    }
    if (target_of_TVMFFIEnvModLookupFromImports != library_find_function) /* renamed in TVM */
        target_of_TVMBackendGetFuncFromEnv = target_of_TVMFFIEnvModLookupFromImports;
}

void host_stop_forwarding()
{
    for (size_t i = 0; i < COUNT(host_functions); i++)
        *host_functions[i].target = host_functions[i].builtin;
}
