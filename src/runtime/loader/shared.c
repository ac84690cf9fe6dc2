/* Copies a shared library's segments into memory, and binds all its symbols immediately. */
#include "runtime/loader/shared.h"

#include "base/error.h"
#include "os/memory.h"
#include "runtime/loader/processor.h"

#include <sys/mman.h>

typedef ELF(Phdr) elf_segment;

enum {
    SECTION_RELR = 19,
    SECTION_ANDROID_REL = 0x60000001,
    SECTION_ANDROID_RELA = 0x60000002,
    SECTION_ANDROID_RELR = 0x6fffff00,
};

struct loader {
    struct image *image;
    struct elf *elf;
    const struct processor *processor;
    symbol_resolver *import;
    struct elf_symbols symbols;
    const elf_segment *segments, *segments_end;
    size_t extent;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_SEGMENT(loader, segment)                                                          \
    for (const elf_segment *segment = (loader)->segments; segment < (loader)->segments_end;        \
         segment++)                                                                                \
        if (segment->p_type == PT_LOAD)
// NOLINTEND(bugprone-macro-parentheses)

static int fail_damaged_table()
{
    return fail("the relocation table is damaged");
}

static int copy_segments(struct loader *loader)
{
    const elf_header *header = loader->elf->header;
    loader->segments =
        elf_get_table(loader->elf, header->e_phoff, header->e_phnum, sizeof(elf_segment));
    if (header->e_type != ET_DYN || !loader->segments || header->e_phnum > 64)
        return fail("the ELF file is not a shared library");
    loader->segments_end = loader->segments + header->e_phnum;
    uint64_t extent = 0;
    size_t alignment = 0;
    FOR_EACH_SEGMENT (loader, segment) {
        if (!elf_get_table(loader->elf, segment->p_offset, segment->p_filesz, 1) ||
            segment->p_filesz > segment->p_memsz ||
            (segment->p_vaddr | segment->p_memsz) > INT32_MAX || segment->p_align > MIB(2) ||
            !powerof2(segment->p_align))
            return fail("a segment is truncated, damaged, or over the limit of 2 GiB");
        extent = MAX(extent, (uint64_t)segment->p_vaddr + segment->p_memsz);
        alignment = MAX(alignment, segment->p_align);
    }
    if (image_reserve(loader->image, extent, alignment) < 0)
        return -1;
    loader->extent = (size_t)extent;
    FOR_EACH_SEGMENT (loader, segment)
        memcpy(loader->image->start + segment->p_vaddr, loader->elf->bytes + segment->p_offset,
               segment->p_filesz);
    return 0;
}

/* If `addend` is nullptr, the word at `offset` is the addend. */
static int apply_relocation(const struct loader *loader, uintptr_t offset, uintptr_t info,
                            const uintptr_t *addend)
{
    uint32_t type = (uint32_t)RELOCATION_TYPE(info);
    size_t index = RELOCATION_SYMBOL(info);
    if (type == 0)
        return 0;
    if (offset >= loader->extent || (index > 0 && index >= loader->symbols.count))
        return fail_damaged_table();
    char *location = loader->image->start + offset;
    uintptr_t base = (uintptr_t)loader->image->start, target = base, addend_value = 0;
    if (addend)
        addend_value = *addend;
    else if (type == loader->processor->relative || type == loader->processor->absolute)
        memcpy(&addend_value, location, sizeof addend_value);
    if (type != loader->processor->relative) {
        if (index == 0 ||
            (type != loader->processor->absolute && type != loader->processor->data_slot &&
             type != loader->processor->jump_slot))
            return reject_relocation(loader->processor, type, RELOCATION_UNSUPPORTED);
        const elf_symbol *symbol = &loader->symbols.items[index];
        const char *name = elf_get_string(loader->elf, loader->symbols.names, symbol->st_name);
        if (get_symbol_type(symbol) == STT_GNU_IFUNC && symbol->st_shndx != SHN_UNDEF)
            return fail("%s is an indirect symbol, which rpcstack's loader lacks", name);
        target = (symbol->st_shndx == SHN_ABS ? 0 : base) + symbol->st_value;
        if ((symbol->st_shndx == SHN_UNDEF || image_is_overridden(loader->elf, name, symbol)) &&
            image_import_symbol(loader->import, name, symbol, &target) < 0)
            return -1;
    }
    write_bytes(location, target + addend_value, sizeof target);
    return 0;
}

static int relocate_plain(const struct loader *loader, const elf_section *section, bool has_addends)
{
    size_t words = has_addends ? 3 : 2, count = section->sh_size / (words * sizeof(uintptr_t));
    const uintptr_t *entry =
        elf_get_table(loader->elf, section->sh_offset, count * words, sizeof *entry);
    for (; entry && count > 0; count--, entry += words)
        if (apply_relocation(loader, entry[0], entry[1], has_addends ? &entry[2] : nullptr) < 0)
            return -1;
    return entry ? 0 : fail_damaged_table();
}

/* RELR: an even word is an offset, and an odd one is a bitmap of the words that follow. */
static int relocate_bitmaps(const struct loader *loader, const elf_section *section)
{
    size_t count = section->sh_size / sizeof(uintptr_t);
    const uintptr_t *word = elf_get_table(loader->elf, section->sh_offset, count, sizeof *word);
    for (uintptr_t next = 0; word && count > 0; count--, word++) {
        bool is_bitmap = *word & 1;
        uintptr_t location = is_bitmap ? next : *word, bits = is_bitmap ? *word >> 1 : 1;
        next = location + (is_bitmap ? 8 * sizeof *word - 1 : 1) * sizeof *word;
        for (; bits; bits >>= 1, location += sizeof *word)
            if (bits & 1 &&
                apply_relocation(loader, location, loader->processor->relative, nullptr) < 0)
                return -1;
    }
    return word ? 0 : fail_damaged_table();
}

struct leb128_reader {
    const uint8_t *position, *end;
    bool is_truncated;
};

/* Signed LEB128. */
static uintptr_t read_leb128(struct leb128_reader *reader)
{
    uint64_t value = 0;
    for (unsigned shift = 0; reader->position < reader->end && shift < 64; shift += 7) {
        uint8_t byte = *reader->position++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return (uintptr_t)(byte & 0x40 && shift < 57 ? value | UINT64_MAX << (shift + 7)
                                                         : value);
    }
    reader->is_truncated = true;
    return 0;
}

/* Android's format: groups of relocations, which may share a type, a step or an addend. */
static int relocate_packed(const struct loader *loader, const elf_section *section,
                           bool has_addends)
{
    enum { SHARES_INFO = 1, SHARES_STEP = 2, SHARES_ADDEND = 4, HAS_ADDEND = 8 };
    const uint8_t *start = (const uint8_t *)loader->elf->bytes + section->sh_offset;
    if (section->sh_size < 4 || memcmp(start, "APS2", 4) != 0)
        return fail_damaged_table();
    struct leb128_reader reader = {start + 4, start + section->sh_size};
    uintptr_t remaining = read_leb128(&reader), offset = read_leb128(&reader), addend = 0;
    while (remaining > 0) {
        uintptr_t count = read_leb128(&reader), flags = read_leb128(&reader);
        uintptr_t step = flags & SHARES_STEP ? read_leb128(&reader) : 0;
        uintptr_t info = flags & SHARES_INFO ? read_leb128(&reader) : 0;
        if (!(flags & HAS_ADDEND))
            addend = 0;
        else if (flags & SHARES_ADDEND)
            addend += read_leb128(&reader);
        if (reader.is_truncated || count > remaining || remaining > loader->elf->size)
            return fail_damaged_table();
        for (remaining -= count; count > 0; count--) {
            offset += flags & SHARES_STEP ? step : read_leb128(&reader);
            info = flags & SHARES_INFO ? info : read_leb128(&reader);
            addend += flags & HAS_ADDEND && !(flags & SHARES_ADDEND) ? read_leb128(&reader) : 0;
            if (apply_relocation(loader, offset, info, has_addends ? &addend : nullptr) < 0)
                return -1;
        }
    }
    return reader.is_truncated ? fail_damaged_table() : 0;
}

static int apply_section(const struct loader *loader, const elf_section *section)
{
    if (section->sh_addr > loader->extent || (section->sh_type == SHT_INIT_ARRAY &&
                                              section->sh_size > loader->extent - section->sh_addr))
        return fail("a section lies outside its segments");
    switch (section->sh_type) {
    case SHT_REL:
    case SHT_RELA:
        return relocate_plain(loader, section, section->sh_type == SHT_RELA);
    case SECTION_RELR:
    case SECTION_ANDROID_RELR:
        return relocate_bitmaps(loader, section);
    case SECTION_ANDROID_REL:
    case SECTION_ANDROID_RELA:
        return relocate_packed(loader, section, section->sh_type == SECTION_ANDROID_RELA);
    default:
        return 0;
    }
}

static int protect_code(const struct loader *loader)
{
    size_t page_size = (size_t)getpagesize();
    FOR_EACH_SEGMENT (loader, code) {
        size_t start = code->p_vaddr / page_size * page_size,
               end = roundup(code->p_vaddr + code->p_memsz, page_size);
        if (!(code->p_flags & PF_X))
            continue;
        FOR_EACH_SEGMENT (loader, data)
            if (data->p_flags & PF_W && data->p_vaddr < end &&
                data->p_vaddr + data->p_memsz > start)
                return fail("the library has code and variables in one page; link it with -z "
                            "max-page-size=%zu",
                            page_size);
        if (make_executable(loader->image->start + start, end - start) < 0)
            return fail("cannot make the library's memory executable: %m");
    }
    return 0;
}

/* Gives symbols and sections their load addresses, for debuggers and backtraces. */
static void rebase_symbols(const struct loader *loader)
{
    uintptr_t base = (uintptr_t)loader->image->start;
    struct elf_symbols tables[] = {elf_get_symbols(loader->elf, SHT_SYMTAB), loader->symbols};
    for (size_t table = 0; table < COUNT(tables); table++)
        for (size_t i = 0; i < tables[table].count; i++) {
            elf_symbol *symbol = &tables[table].items[i];
            if (symbol->st_shndx == SHN_UNDEF || symbol->st_shndx == SHN_ABS)
                continue;
            symbol->st_value += base;
            if (table == 1 && symbol_is_public(symbol))
                image_add_export(
                    loader->image,
                    elf_get_string(loader->elf, loader->symbols.names, symbol->st_name),
                    symbol->st_value);
        }
    FOR_EACH_SECTION (loader->elf, section)
        section->sh_addr += section->sh_flags & SHF_ALLOC ? base : 0;
}

static int load_library(struct loader *loader)
{
    struct elf *elf = loader->elf;
    if (!loader->processor)
        return fail("rpcstack's loader does not know this processor");
    if (elf_open(elf, elf->bytes, elf->size) < 0 || copy_segments(loader) < 0)
        return -1;
    loader->symbols = elf_get_symbols(elf, SHT_DYNSYM);
    FOR_EACH_SECTION (elf, section)
        if (section->sh_flags & SHF_ALLOC &&
            (image_check_section(elf, section) < 0 || apply_section(loader, section) < 0))
            return -1;
    if (protect_code(loader) < 0)
        return -1;
    rebase_symbols(loader);
    return 0;
}

struct image *load_shared(const char *name, char *bytes, size_t size,
                          const struct processor *processor, symbol_resolver *import)
{
    struct image *image = image_new(name, 1);
    image->files->elf = (struct elf){bytes, size};
    if (load_library(&(struct loader){image, &image->files->elf, processor, import}) == 0)
        return image;
    image_close(image);
    return nullptr;
}
