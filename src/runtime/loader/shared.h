/* Loads a shared library without a dynamic linker. Its dependencies are not loaded. */
#pragma once

#include "runtime/loader/image.h"
#include "runtime/loader/relocation.h"

/* Takes ownership of `bytes`, even on failure. Runs none of the code. */
struct image *load_shared(const char *name, char *bytes, size_t size,
                          const struct processor *processor, symbol_resolver *import);
