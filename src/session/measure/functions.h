/* The session functions of protocol/tvm/measure.h. Their context is the struct session. */
#pragma once

#include "runtime/native.h"

extern const struct native measure_functions[];
