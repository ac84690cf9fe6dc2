/* Creates an installed runtime's module from an image that a session has loaded. */
#pragma once

#include "runtime/builtin/library.h"

struct module_importer {
    enum library_abi abi; /* kernels of another ABI run in the built-in runtime */
    struct module *(*load_file)(const char *path);
    int (*register_symbol)(const char *name, void *address); /* nullptr before TVM 0.13 */
    struct module *(*get_system_library)(const char *prefix);
};

/* Implements load_module() of struct runtime. */
struct module *import_image(const struct module_importer *importer, struct image *image,
                            const char *path);
