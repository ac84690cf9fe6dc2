/* Finds the user's TVM libraries without running Python or loading any library. */
#pragma once

#include "base/strings.h"
#include "runtime/runtime.h"

/* All zero means only the built-in runtime. */
struct installations {
    char *directories[GENERATIONS];
    char *origin; /* after an automatic search: a phrase that says where it was found */
};

/* True for "auto", and for "auto:" followed by the program that `run` starts. */
bool runtime_is_automatic(const char *choice);
/* `choices` has the values of --runtime, one on each line. */
int runtime_locate(const char *choices, struct installations *found);
/* "builtin", or the directories, as a new string. */
char *installations_describe(const struct installations *installations);
void installations_clear(struct installations *installations);

#define AUTO_INSTALLATIONS __attribute__((cleanup(installations_clear))) struct installations

/*
 * Paths of a runtime's libraries as new strings, or nullptr. TVM 0.20 and older have no FFI
 * library.
 */
char *locate_runtime_library(const char *directory);
char *locate_ffi_library(const char *directory);
/* The paths of the optional libraries, such as GPU back ends, in `directory`. */
struct strings locate_back_ends(const char *directory);
