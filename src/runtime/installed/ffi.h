/* The installed TVM, reached through the C interface of its FFI library. */
#pragma once

#include "runtime/installed/foreign.h"

/* Binds to the open FFI library. */
int ffi_bind(void *library);

/*
 * Call it once the runtime library is open. It tries a copy, because no version number shows the
 * packing.
 */
enum packing ffi_detect_packing(const char *copy_function);

/* A global function, or nullptr. */
struct function *ffi_find_function(const char *name);

#define FFI_CALL(result, name, ...)                                                                \
    call_foreign_global(ffi_find_function, name, VALUE_LIST(__VA_ARGS__), result)

/* `config` is nullptr if TVM passes only the source. */
typedef int compiler(const char *source, const char *config, struct value *result);
/* Defines a global function for TVM to call, unless there is one of that name. */
void ffi_register_compiler(const char *name, compiler *compile);

/* A tensor object over `descriptor`, which retains `owner` unless that is nullptr. */
struct tensor *ffi_export_tensor(const DLTensor *descriptor, struct tensor *owner);
/* Lets kernels allocate their results, with TVMFFIEnvTensorAlloc(), in `runtime`. */
void ffi_set_tensor_allocator(const struct runtime *runtime);

/* Fails with the error that TVM has raised in this thread. */
int ffi_fail_with_raised_error();
void *ffi_get_current_stream(DLDevice device);
