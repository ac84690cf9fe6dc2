/* The registers at a fault, for a signal handler. */
#pragma once

#include "base/util.h"

struct fault {
    uintptr_t instruction;
    uintptr_t caller; /* the link register, or 0 on a processor without one */
};

/* From the handler's third argument. All zero on an unsupported architecture. */
struct fault get_fault_registers(const void *context);

/* Sets the soft RLIMIT_CORE, capped at the hard limit. */
void set_core_size_limit(uint64_t size);
