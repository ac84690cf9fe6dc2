/* Relocations, and the interface of the processor-specific code that applies them. */
#pragma once

#include "base/util.h"

enum { STUB_SIZE = 32 };

/* The state that the relocations of one section share. */
struct section_context {
    const struct relocation *relocations;
    size_t count;
    uintptr_t load_bias;  /* of a shared library */
    uintptr_t got;        /* of an object file: the start of its global offset table */
    char *code, *veneers; /* `veneers` has one spare stub for each 4 KiB of code */
};

struct relocation {
    const struct section_context *context;
    uint32_t type;
    char *location; /* eight bytes from this address are writable */
    uintptr_t symbol;
    intptr_t addend; /* 0 on 32-bit ARM, which stores the addend at `location` */
    bool is_function;

    /*
     * Object files only. Calls to a public symbol go through a stub, as they would after linking.
     */
    bool is_public;
    uintptr_t *slot;
    char *stub;
};

enum relocation_status { RELOCATION_APPLIED, RELOCATION_OUT_OF_RANGE, RELOCATION_UNSUPPORTED };

struct relocation_name {
    uint32_t type;
    const char *name;
};

#define NAMED(type) {type, #type}

struct processor {
    /* The relocation types that shared libraries use. */
    uint32_t absolute, data_slot, jump_slot, relative;
    /* For object files. */
    enum relocation_status (*apply_relocation)(const struct relocation *);
    const struct relocation_name *rejected_types; /* ends with a nullptr name */
};

extern const struct processor x86_64_processor, aarch64_processor, arm_processor, riscv64_processor;

static inline uint32_t read_uint32(const char *location)
{
    uint32_t word;
    memcpy(&word, location, sizeof word);
    return word;
}

/* Writes the low `size` bytes of `value`. */
static inline enum relocation_status write_bytes(char *location, uint64_t value, size_t size)
{
    memcpy(location, &value, size);
    return RELOCATION_APPLIED;
}

/* Replaces the bits of an instruction that `mask` selects. */
static inline enum relocation_status patch_instruction(char *location, uint32_t mask, uint64_t bits)
{
    return write_bytes(location, (read_uint32(location) & ~mask) | (bits & mask), 4);
}

static inline bool fits_signed(uint64_t value, unsigned bits)
{
    return (value + ((uint64_t)1 << (bits - 1))) >> bits == 0;
}

static inline enum relocation_status write_signed32(char *location, uint64_t value)
{
    return fits_signed(value, 32) ? write_bytes(location, value, 4) : RELOCATION_OUT_OF_RANGE;
}

/* Stores `address` in the symbol's slot, and returns the slot's address. */
static inline uintptr_t fill_got_slot(const struct relocation *relocation, uintptr_t address)
{
    *relocation->slot = address;
    return (uintptr_t)relocation->slot;
}

/* Writes `code`, which jumps to the address that follows it, and then `target`. */
static inline uintptr_t make_stub(char *stub, const void *code, size_t size, uintptr_t target)
{
    memcpy(stub, code, size);
    memcpy(stub + size, &target, sizeof target);
    return (uintptr_t)stub;
}

/* The address that a call to the symbol branches to. */
static inline uintptr_t get_call_target(const struct relocation *relocation, const void *code,
                                        size_t size)
{
    return relocation->is_public ? make_stub(relocation->stub, code, size, relocation->symbol)
                                 : relocation->symbol;
}
