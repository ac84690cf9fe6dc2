/* An installed TVM of 0.20 or older, reached through its C interface. */
#pragma once

#include "runtime/installed/foreign.h"
#include "runtime/legacy.h"

/* TVM's name, and the parameters. Each returns 0, or sets an error for fail_with_old_error(). */
#define OLD_FUNCTIONS(X)                                                                           \
    X(TVMFuncGetGlobal, (const char *, void **))                                                   \
    X(TVMFuncCall, (void *, union legacy_value *, int *, int, union legacy_value *, int *))        \
    X(TVMFuncFree, (void *))                                                                       \
    X(TVMObjectFree, (void *))                                                                     \
    X(TVMArrayFree, (void *))                                                                      \
    X(TVMModFree, (void *))                                                                        \
    X(TVMModLoadFromFile, (const char *, const char *, void **))                                   \
    X(TVMModGetFunction, (void *, const char *, int, void **))                                     \
    X(TVMModImport, (void *, void *))                                                              \
    X(TVMDeviceAllocDataSpaceWithScope,                                                            \
      (DLDevice, int, const int64_t *, DLDataType, const char *, void **))                         \
    X(TVMDeviceFreeDataSpace, (DLDevice, void *))                                                  \
    X(TVMDeviceCopyDataFromTo, (const DLTensor *, const DLTensor *, void *))                       \
    X(TVMStreamCreate, (int, int, void **))                                                        \
    X(TVMStreamFree, (int, int, void *))                                                           \
    X(TVMSetStream, (int, int, void *))                                                            \
    X(TVMSynchronize, (int, int, void *))

#define OLD_MEMBER(name, parameters) int(*name) parameters; // NOLINT(bugprone-macro-parentheses)

extern struct old_api {
    OLD_FUNCTIONS(OLD_MEMBER)
    const char *(*TVMGetLastError)();
} old_api;

int old_bind(void *library);
/*
 * Fails with TVM's last error or, unless `missing_function` is nullptr, with that function's
 * absence.
 */
int fail_with_old_error(const char *missing_function);

/* A build may omit functions, so a missing one is an error only when it is called. */
#define OLD(name, ...)                                                                             \
    (!old_api.name               ? fail_with_old_error(#name)                                      \
     : old_api.name(__VA_ARGS__) ? fail_with_old_error(nullptr)                                    \
                                 : 0)

/* A global function, or nullptr. */
struct function *old_find_function(const char *name);

/* Takes ownership of TVM's handle. */
struct module *old_wrap_module(void *foreign);

#define OLD_CALL(result, name, ...)                                                                \
    call_foreign_global(old_find_function, name, VALUE_LIST(__VA_ARGS__), result)
