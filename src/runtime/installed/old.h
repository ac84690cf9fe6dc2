/* The runtime that the user's own library of TVM 0.20 or older provides. */
#pragma once

#include "runtime/runtime.h"

/* A build with CUDA links the driver but does not initialize it, so the process may still fork. */
const struct runtime *old_runtime_open(const char *directory);
