/* Finds an ELF file's sections, strings and symbols, within its bounds. */
#include "runtime/loader/elf.h"

#include "base/error.h"

void *elf_get_table(const struct elf *elf, uint64_t offset, uint64_t count, size_t item_size)
{
    bool is_in_bounds = offset <= elf->size && count <= (elf->size - offset) / item_size;
    return is_in_bounds && offset % MIN(item_size, sizeof(void *)) == 0 ? elf->bytes + offset
                                                                        : nullptr;
}

/* Loading writes addresses into sections, so none may overlap the validated headers. */
static bool has_valid_range(const struct elf *elf, const elf_section *section)
{
    uint64_t start = section->sh_offset, end = start + section->sh_size;
    uint64_t table = elf->header->e_shoff, table_end = table + elf->section_count * sizeof *section;
    return elf_get_table(elf, start, section->sh_size, 1) &&
           (start == end || (start >= sizeof(elf_header) && (end <= table || start >= table_end)));
}

int elf_open(struct elf *elf, char *bytes, size_t size)
{
    elf_header *header = (elf_header *)bytes;
    *elf = (struct elf){bytes, size, header};
    if (size < sizeof *header || memcmp(bytes, ELFMAG, SELFMAG) != 0 ||
        header->e_ident[EI_CLASS] != ELF_CLASS)
        return fail("the file is not an ELF file for this processor");
    elf->sections = elf_get_table(elf, header->e_shoff, header->e_shnum, sizeof(elf_section));
    if (!elf->sections || header->e_shoff < sizeof *header ||
        header->e_shentsize != sizeof(elf_section) || header->e_shstrndx >= header->e_shnum ||
        header->e_shnum >= SHN_LORESERVE)
        return fail("the section header table is missing or damaged");
    elf->section_count = header->e_shnum;
    FOR_EACH_SECTION (elf, section)
        if (section->sh_type != SHT_NOBITS && !has_valid_range(elf, section))
            return fail("section %td is truncated or damaged", section - elf->sections);
    return 0;
}

const char *elf_get_string(const struct elf *elf, const elf_section *strings, size_t offset)
{
    if (strings->sh_type != SHT_STRTAB || offset >= strings->sh_size)
        return "";
    const char *table = elf->bytes + strings->sh_offset;
    return table[strings->sh_size - 1] == '\0' ? table + offset : "";
}

const char *elf_get_section_name(const struct elf *elf, const elf_section *section)
{
    return elf_get_string(elf, &elf->sections[elf->header->e_shstrndx], section->sh_name);
}

struct elf_symbols elf_get_symbols(const struct elf *elf, uint32_t type)
{
    FOR_EACH_SECTION (elf, section) {
        size_t count = section->sh_size / sizeof(elf_symbol);
        elf_symbol *items = elf_get_table(elf, section->sh_offset, count, sizeof *items);
        if (section->sh_type == type && items && section->sh_link < elf->section_count)
            return (struct elf_symbols){items, count, &elf->sections[section->sh_link]};
    }
    return (struct elf_symbols){};
}

struct elf_symbols elf_get_all_symbols(const struct elf *elf)
{
    struct elf_symbols symbols = elf_get_symbols(elf, SHT_SYMTAB);
    return symbols.count > 0 ? symbols : elf_get_symbols(elf, SHT_DYNSYM);
}

uintptr_t elf_get_symbol_address(const struct elf *elf, const elf_symbol *symbol)
{
    bool is_relative = elf->header->e_type == ET_REL && symbol->st_shndx < elf->section_count;
    return symbol->st_value + (is_relative ? elf->sections[symbol->st_shndx].sh_addr : 0);
}

const char *elf_find_function(const struct elf *elf, uintptr_t *address)
{
    struct elf_symbols symbols = elf_get_all_symbols(elf);
    for (size_t i = 0; i < symbols.count; i++) {
        const elf_symbol *symbol = &symbols.items[i];
        uintptr_t offset = *address - elf_get_symbol_address(elf, symbol);
        offset += elf->header->e_machine == EM_ARM && symbol->st_value & 1; /* the Thumb bit */
        if (get_symbol_type(symbol) == STT_FUNC && symbol->st_shndx && offset < symbol->st_size) {
            *address = offset;
            return elf_get_string(elf, symbols.names, symbol->st_name);
        }
    }
    return nullptr;
}
