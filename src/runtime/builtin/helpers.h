/* Compiler support routines, for operations that a processor has no instruction for. */
#pragma once

struct named_address {
    const char *name;
    const void *address;
};

/* Ends with a nullptr name. */
extern const struct named_address compiler_helpers[];
