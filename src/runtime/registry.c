/* Looks up global functions, and explains why one is missing. */
#include "runtime/registry.h"

#include "base/error.h"

static struct {
    const struct native *const *tables;
    void *context;
    const struct runtime *runtime;
    enum generation client_generation;
} registry;

void registry_set_functions(const struct native *const *tables, void *context)
{
    registry.tables = tables;
    registry.context = context;
}

void registry_set_runtime(const struct runtime *runtime, enum generation client_generation)
{
    registry.runtime = runtime;
    registry.client_generation = client_generation;
}

struct function *find_global_function(const char *name)
{
    for (const struct native *const *table = registry.tables; table && *table; table++) {
        const struct native *native = native_find(*table, name);
        if (native)
            return native_new(native, registry.context, (struct value){});
    }
    return registry.runtime ? registry.runtime->find_function(name) : nullptr;
}

int call_global_function(const char *name, const struct value *args, int count,
                         struct value *result)
{
    AUTO_VALUE found = {};
    if (return_object(&found, find_global_function(name)) < 0)
        return fail("there is no global function %s", name);
    return function_call(found.function, args, count, result);
}

enum generation get_client_generation()
{
    return registry.client_generation;
}

const char *describe_client()
{
    return registry.client_generation == GENERATION_OLD ? "a client of TVM 0.20 or older"
                                                        : "the client";
}

const char *get_runtime_advice()
{
    return registry.client_generation == GENERATION_OLD
               ? "add --runtime DIR to the server, naming the libtvm_runtime.so of TVM 0.20 or "
                 "older"
               : "add --runtime DIR to the server, naming the libraries of TVM 0.22 or later";
}

int reject_python_function(const char *text)
{
    static const char *const names[] = {"relax.run.unique",          "relax.run.nonzero",
                                        "relax.run.print",           "relax.run.assert_op",
                                        "relax.run.shape_to_tensor", "vm.builtin.debug_print"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (strstr(text, names[i]))
            return fail(
                "%s is defined only by TVM's Python package, and rpcstack's server runs no Python; "
                "serve this model with TVM's own server, through `command =` in a [server] section "
                "(see rpcstack.ini(5))",
                names[i]);
    return 0;
}
