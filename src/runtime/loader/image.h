/* Code that is loaded in memory, by rpcstack's loader or by the dynamic linker. */
#pragma once

#include "runtime/loader/elf.h"

#include <uthash.h>

/*
 * Returns the address of one of this process's symbols, or nullptr. With `has_weak_definition`, it
 * returns only a symbol that the dynamic linker would prefer to the module's weak one.
 */
typedef void *symbol_resolver(const char *name, bool has_weak_definition);

struct export
{
    const char *name;
    void *address;
    UT_hash_handle hh;
};

/* An entry of GDB's JIT interface, which describes code that has no file. */
struct debugger_entry {
    struct debugger_entry *next, *prev;
    const char *bytes;
    uint64_t size;
};

struct image_file {
    struct elf elf; /* its sections and symbols have the addresses at which they were loaded */
    struct debugger_entry entry;
};

struct image {
    char *name;
    void *handle; /* from dlopen(); if it is set, the following members are unused */
    char *start;
    size_t size;
    struct export *exports;
    struct image *next;
    size_t file_count;
    struct image_file files[];
};

struct image *image_new(const char *name, size_t file_count);
void image_close(struct image *image);

/* A symbol that the image itself exports, excluding its dependencies, or nullptr. */
void *image_find_symbol(const struct image *image, const char *name);

/* For the loaders. The memory is zeroed and writable, and has eight spare bytes at its end. */
int image_reserve(struct image *image, uint64_t size, size_t alignment);
/* Copies a section's contents, and discards the source pages of a large one. */
void image_copy_section(char *target, char *contents, size_t size);
void image_add_export(struct image *image, const char *name, uintptr_t address);
/* Rejects a section that only the dynamic linker supports. */
int image_check_section(const struct elf *elf, const elf_section *section);
/* Whether this process's function must replace the one that the file defines. */
bool image_is_overridden(const struct elf *elf, const char *name, const elf_symbol *symbol);
/* The address of a symbol that no file of the image defines. */
int image_import_symbol(symbol_resolver *import, const char *name, const elf_symbol *symbol,
                        uintptr_t *address);

/* Registers a relocated image with debuggers, and runs its constructors. */
void image_start(struct image *image);

/* The list of images that image_start() has been called for. */
const struct image *get_started_images();
