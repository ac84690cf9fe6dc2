/* Queries to the dynamic linker beyond dlsym(). */
#pragma once

#include "base/util.h"

/* Unlike dlsym(), this does not search the library's dependencies, such as libm. */
void *find_library_symbol(void *library, const char *name);
/* The file that holds this code or data, or nullptr. */
const char *find_mapped_file(const void *address);
/* The same, "" for the program, with the file's load bias. */
const char *find_mapped_file_and_bias(uintptr_t address, uintptr_t *bias);
