/* The processor that this program runs on, and whether a module was compiled for it. */
#pragma once

#include "runtime/loader/elf.h"
#include "runtime/loader/relocation.h"

extern const elf_header executable_header __asm__("__ehdr_start");

/* nullptr if the loader does not support this processor. */
extern const struct processor *const native_processor;

/*
 * Rejects machine code that cannot run here, and names the target option to change. Accepts other
 * data.
 */
int check_processor(const char *bytes, size_t size);
int check_processor_of_file(const char *path);

/* Sets the error for a relocation that could not be applied, and returns -1. */
int reject_relocation(const struct processor *processor, uint32_t type,
                      enum relocation_status status);
