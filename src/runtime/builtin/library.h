/* The built-in runtime's modules: images of CPU kernels, of either ABI. */
#pragma once

#include "runtime/loader/image.h"
#include "runtime/object.h"

enum library_abi { ABI_CURRENT, ABI_LEGACY, ABI_0_21 };

enum library_abi library_detect_abi(const struct image *image);
bool library_embeds_modules(const struct image *image);

/* Takes ownership of `image`. */
struct module *library_create_module(struct image *image);

/* The kernels that libraries have registered from their constructors. */
int library_register_system_symbol(const char *name, void *address, bool legacy);
bool library_has_system_symbols();
struct module *library_create_system_module(const char *prefix);

/*
 * Resolves a function that a kernel calls: first in its module's imports, then among the globals.
 */
int library_find_function(void *module, const char *name, void **function);
