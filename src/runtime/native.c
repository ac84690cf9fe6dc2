/* Wraps a C function as a callable value. */
#include "runtime/native.h"

struct closure {
    struct function function;
    const struct native *native;
    void *context;
    struct value captured;
};

static int call_closure(struct function *function, const struct value *args, int count,
                        struct value *result)
{
    const struct closure *closure = (struct closure *)function;
    if (check_arguments(closure->native->name, closure->native->signature, args, count) < 0)
        return -1;
    return closure->native->body(
        &(struct invocation){args, count, result, closure->context, &closure->captured});
}

static void dispose_closure(struct object *object)
{
    value_clear(&((struct closure *)object)->captured);
}

const struct native *native_find(const struct native *table, const char *name)
{
    for (; table->name; table++)
        if (string_equal(table->name, name))
            return table;
    return nullptr;
}

struct function *native_new(const struct native *native, void *context, struct value captured)
{
    struct closure *closure = object_new(sizeof *closure, TYPE_FUNCTION, dispose_closure);
    closure->function.call = call_closure;
    closure->native = native;
    closure->context = context;
    closure->captured = captured;
    return &closure->function;
}

const struct native *get_native(const struct function *function)
{
    return function->call == call_closure ? ((const struct closure *)function)->native : nullptr;
}
