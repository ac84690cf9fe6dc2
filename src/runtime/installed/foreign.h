/* The code that the bindings of both generations of TVM share. */
#pragma once

#include "runtime/runtime.h"

/* The methods of objects that wrap an installed runtime's. */
struct foreign_operations {
    void (*dispose)(struct object *);
    int (*call)(struct function *, const struct value *args, int count, struct value *result);
    int (*find)(struct module *, const char *name, bool in_imports, struct value *result);
    int (*import)(struct module *, struct module *child);
    enum packing packing;
};

/*
 * Takes ownership of `foreign`, even on failure. `descriptor` is read only for a tensor. Any type
 * but a function, a module or a tensor becomes an opaque TYPE_OBJECT.
 */
void *wrap_foreign(const struct foreign_operations *operations, enum type type, void *foreign,
                   const DLTensor *descriptor);
int reject_builtin_argument(int index);

typedef struct function *function_finder(const char *name);

int call_foreign_global(function_finder *find_function, const char *name, const struct value *args,
                        int count, struct value *result);
/* If a query for "exist" fails, the device does not exist. */
int get_foreign_attribute(function_finder *find_function, bool names_attributes, DLDevice device,
                          const char *name, struct value *result);
