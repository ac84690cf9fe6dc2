/* The C library symbols that a static agent exports to the modules that it loads. */
#pragma once

#include "runtime/builtin/helpers.h"

/* Returns nullptr in an agent that has a dynamic linker. */
const struct named_address *c_library_get_functions();
