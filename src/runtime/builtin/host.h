/*
 * The functions that compiled kernels import from the process that loads them. LLVM code calls most
 * of them through slots, pointer variables that the loader fills. The others, and all of them in C
 * code, are undefined symbols, so the program exports them. An export also hides the installed
 * runtime's function of that name, so each forwards through a replaceable pointer.
 */
#pragma once

#include "runtime/loader/image.h"

/* Creates a module from an image, and fills its slots with the built-in runtime's functions. */
struct module *host_create_module(struct image *image);
/* Fills the slots that are still empty with the exports' current targets. */
void host_fill_empty_slots(const struct image *image);
/* The export of that name, or nullptr. */
void *host_find_function(const char *name);

/* Forwards each export to the function of the same name in `library`, if there is one. */
void host_forward_to(void *library);
void host_stop_forwarding();
