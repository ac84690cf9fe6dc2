/*
 * The process's global functions: the session's own, then the selected runtime's. The registry is
 * process-wide, as in TVM, because kernels look functions up through a C ABI that has no context.
 */
#pragma once

#include "runtime/native.h"
#include "runtime/runtime.h"

/* Borrows `tables`, which ends with nullptr. Each of its functions receives `context`. */
void registry_set_functions(const struct native *const *tables, void *context);
void registry_set_runtime(const struct runtime *runtime, enum generation client_generation);

/* A new reference, or nullptr. */
struct function *find_global_function(const char *name);
int call_global_function(const char *name, const struct value *args, int count,
                         struct value *result);

#define CALL_GLOBAL(result, name, ...) call_global_function(name, VALUE_LIST(__VA_ARGS__), result)

enum generation get_client_generation();
/* For error messages: the client, and the flag that adds an installed runtime that matches it. */
const char *describe_client();
const char *get_runtime_advice();
/* Fails if `text` contains the name of a function that only TVM's Python package defines. */
int reject_python_function(const char *text);
