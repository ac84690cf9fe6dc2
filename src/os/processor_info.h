/* Describes this machine's processor in LLVM's terms, for compiling kernels that will run here. */
#pragma once

#include "base/strings.h"

struct processor_info {
    const char *triple; /* empty for an unknown architecture */
    const char *cpu;    /* the baseline that `features` add to */
    struct strings features;
    size_t l1d_bytes, l2_bytes; /* of the fastest allowed CPU; 0 if sysfs does not list them */
};

/* The caller clears `features`. */
struct processor_info get_processor_info();
