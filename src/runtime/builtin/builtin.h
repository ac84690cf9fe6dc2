/* The runtime that runs CPU kernels of every supported release without TVM's libraries. */
#pragma once

#include "runtime/runtime.h"

extern const struct runtime builtin_runtime;
