/* A view of an ELF file of this program's word size. Nothing in the file is trusted. */
#pragma once

#include "base/util.h"

#include <elf.h>

#if UINTPTR_MAX > UINT32_MAX
#define ELF(name) Elf64_##name
#define ELF_CLASS ELFCLASS64
#define RELOCATION_TYPE ELF64_R_TYPE
#define RELOCATION_SYMBOL ELF64_R_SYM
#else
#define ELF(name) Elf32_##name
#define ELF_CLASS ELFCLASS32
#define RELOCATION_TYPE ELF32_R_TYPE
#define RELOCATION_SYMBOL ELF32_R_SYM
#endif

typedef ELF(Ehdr) elf_header;
typedef ELF(Shdr) elf_section;
typedef ELF(Sym) elf_symbol;

struct elf_symbols {
    elf_symbol *items;
    size_t count;
    const elf_section *names;
};

struct elf {
    char *bytes;
    size_t size;
    elf_header *header;
    elf_section *sections;
    size_t section_count;
};

/* Borrows `bytes`, which must be aligned. On success, every section is within them. */
int elf_open(struct elf *elf, char *bytes, size_t size);

/* An array in the file, or nullptr if it is misaligned or out of bounds. */
void *elf_get_table(const struct elf *elf, uint64_t offset, uint64_t count, size_t item_size);
/* The string at `offset`, or "" if the offset is invalid. */
const char *elf_get_string(const struct elf *elf, const elf_section *strings, size_t offset);
const char *elf_get_section_name(const struct elf *elf, const elf_section *section);

/*
 * `type` is SHT_SYMTAB or SHT_DYNSYM. The result is empty if the file has no valid table of that
 * type.
 */
struct elf_symbols elf_get_symbols(const struct elf *elf, uint32_t type);
/* SHT_SYMTAB, or SHT_DYNSYM if the file is stripped. */
struct elf_symbols elf_get_all_symbols(const struct elf *elf);
/* For a symbol that the file defines, using the load addresses of its sections. */
uintptr_t elf_get_symbol_address(const struct elf *elf, const elf_symbol *symbol);
/* The name of the function that contains *address, which becomes an offset in it, or nullptr. */
const char *elf_find_function(const struct elf *elf, uintptr_t *address);

static inline unsigned get_symbol_type(const elf_symbol *symbol)
{
    return ELF32_ST_TYPE(symbol->st_info);
}

static inline unsigned get_symbol_binding(const elf_symbol *symbol)
{
    return ELF32_ST_BIND(symbol->st_info);
}

/* Whether code outside its library may use it. */
static inline bool symbol_is_public(const elf_symbol *symbol)
{
    unsigned visibility = ELF32_ST_VISIBILITY(symbol->st_other);
    return get_symbol_binding(symbol) != STB_LOCAL &&
           (visibility == STV_DEFAULT || visibility == STV_PROTECTED);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_SECTION(elf, section)                                                             \
    for (elf_section *section = (elf)->sections; section < (elf)->sections + (elf)->section_count; \
         section++)
// NOLINTEND(bugprone-macro-parentheses)
