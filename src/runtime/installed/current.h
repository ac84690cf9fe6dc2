/* The runtime that the user's libraries provide: those of TVM 0.22 or later, or of tvm_tirx. */
#pragma once

#include "runtime/runtime.h"

/* Loads the libraries but no GPU driver, so the process may still fork. */
const struct runtime *current_runtime_open(const char *directory);
