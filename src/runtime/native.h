/* Functions that are implemented in C here, and that clients call by name. */
#pragma once

#include "runtime/object.h"

struct invocation {
    const struct value *args; /* already checked against the signature */
    int count;
    struct value *result;
    void *context; /* for a session's function, the struct session */
    const struct value *captured;
};

struct native {
    const char *name;
    const char *signature; /* in the format of check_arguments() */
    int (*body)(const struct invocation *);
    bool streams_last_argument; /* `body` reads a final bytes argument from the connection */
};

/* `table` ends with a nullptr name. Returns nullptr if it lacks `name`. */
const struct native *native_find(const struct native *table, const char *name);
/* Takes ownership of `captured`. */
struct function *native_new(const struct native *native, void *context, struct value captured);
/* The definition of a function, or nullptr if it is not a native one. */
const struct native *get_native(const struct function *function);
