/* Lays out the sections of object files, resolves their symbols, and relocates them. */
#include "runtime/loader/objects.h"

#include "base/error.h"
#include "os/memory.h"
#include "runtime/loader/processor.h"

#include <sys/mman.h>

constexpr size_t ALIGNMENT_MAX = MIB(2);

/* In address order. Each starts on a page boundary. */
enum segment { SEGMENT_CODE, SEGMENT_CONSTANTS, SEGMENT_VARIABLES, SEGMENT_COUNT };

struct unit {
    struct elf *elf;
    struct elf_symbols symbols;
    uint64_t stubs, slots; /* offsets in the image; each symbol has a stub and a slot */
};

struct definition {
    const struct unit *unit;
    const elf_symbol *symbol;
    UT_hash_handle hh;
};

struct linker {
    struct image *image;
    const struct processor *processor;
    symbol_resolver *import;
    struct unit *units;
    struct definition *definitions;
    uint64_t size, veneers, segment_ends[SEGMENT_COUNT];
    size_t alignment;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_UNIT(linker, unit)                                                                \
    for (struct unit *unit = (linker)->units;                                                      \
         unit < (linker)->units + (linker)->image->file_count; unit++)
// NOLINTEND(bugprone-macro-parentheses)

static bool is_loaded(const elf_section *section)
{
    return section->sh_flags & SHF_ALLOC;
}

static enum segment get_segment(const elf_section *section)
{
    return section->sh_flags & SHF_EXECINSTR ? SEGMENT_CODE
           : section->sh_flags & SHF_WRITE   ? SEGMENT_VARIABLES
                                             : SEGMENT_CONSTANTS;
}

/*
 * Sizes are clamped so that the total cannot overflow. image_reserve() rejects an excessive total.
 */
static uint64_t reserve_range(struct linker *linker, uint64_t size, size_t alignment)
{
    uint64_t start = roundup(linker->size, (uint64_t)MAX(alignment, 1));
    linker->size = start + MIN(size, UINT32_MAX);
    linker->alignment = MAX(linker->alignment, alignment);
    return start;
}

static int lay_out_sections(struct linker *linker, struct elf *elf, enum segment segment)
{
    FOR_EACH_SECTION (elf, section) {
        if (!is_loaded(section) || get_segment(section) != segment)
            continue;
        if (section->sh_addralign > ALIGNMENT_MAX || !powerof2(section->sh_addralign))
            return fail("a section's alignment of %ju is not a power of two up to 2 MiB",
                        (uintmax_t)section->sh_addralign);
        if (segment == SEGMENT_CODE && section->sh_flags & SHF_WRITE)
            return fail("section %s is both writable and executable",
                        elf_get_section_name(elf, section));
        if (image_check_section(elf, section) < 0)
            return -1;
        section->sh_addr =
            (uintptr_t)reserve_range(linker, section->sh_size, section->sh_addralign);
        /* The unwinder expects a zero terminator. */
        reserve_range(linker, string_equal(elf_get_section_name(elf, section), ".eh_frame") ? 4 : 0,
                      1);
    }
    return 0;
}

static int lay_out_image(struct linker *linker)
{
    for (enum segment segment = 0; segment < SEGMENT_COUNT; segment++) {
        FOR_EACH_UNIT (linker, unit)
            if (lay_out_sections(linker, unit->elf, segment) < 0)
                return -1;
        if (segment == SEGMENT_CODE)
            linker->veneers =
                reserve_range(linker, (linker->size / 4096 + 1) * STUB_SIZE, STUB_SIZE);
        FOR_EACH_UNIT (linker, unit) {
            if (segment == SEGMENT_CODE)
                unit->stubs =
                    reserve_range(linker, (uint64_t)unit->symbols.count * STUB_SIZE, STUB_SIZE);
            if (segment == SEGMENT_CONSTANTS)
                unit->slots =
                    reserve_range(linker, unit->symbols.count * sizeof(void *), sizeof(void *));
        }
        linker->segment_ends[segment] = segment == SEGMENT_VARIABLES
                                            ? linker->size
                                            : reserve_range(linker, 0, (size_t)getpagesize());
    }
    return image_reserve(linker->image, linker->size, linker->alignment);
}

static void copy_sections(const struct linker *linker, struct elf *elf)
{
    FOR_EACH_SECTION (elf, section) {
        section->sh_addr =
            is_loaded(section) ? (uintptr_t)linker->image->start + section->sh_addr : 0;
        if (section->sh_addr && section->sh_type != SHT_NOBITS)
            image_copy_section(address_to_pointer(section->sh_addr),
                               elf->bytes + section->sh_offset, section->sh_size);
    }
}

static const char *get_symbol_name(const struct unit *unit, const elf_symbol *symbol)
{
    return elf_get_string(unit->elf, unit->symbols.names, symbol->st_name);
}

static int define_symbol(struct linker *linker, const struct unit *unit, const elf_symbol *symbol)
{
    const char *name = get_symbol_name(unit, symbol);
    if (symbol->st_shndx == SHN_COMMON || get_symbol_type(symbol) == STT_GNU_IFUNC)
        return fail_with_code(ERROR_UNSUPPORTED_OBJECT,
                              "%s is a common or indirect symbol, which rpcstack's loader lacks",
                              name);
    if (symbol->st_shndx == SHN_UNDEF || get_symbol_binding(symbol) == STB_LOCAL)
        return 0;
    struct definition *definition;
    HASH_FIND_STR(linker->definitions, name, definition);
    if (!definition) {
        definition = NEW(struct definition);
        HASH_ADD_KEYPTR(hh, linker->definitions, name, strlen(name), definition);
    } else if (get_symbol_binding(symbol) != STB_GLOBAL) {
        return 0;
    } else if (get_symbol_binding(definition->symbol) == STB_GLOBAL) {
        return fail("%s is defined twice", name);
    }
    definition->unit = unit;
    definition->symbol = symbol;
    return 0;
}

/*
 * The dynamic linker would let libgcc's helpers preempt weak ones. Do the same, for equal timings.
 */
static uintptr_t get_definition_address(const struct linker *linker, const struct unit *unit,
                                        const elf_symbol *symbol)
{
    bool is_preemptible = get_symbol_binding(symbol) == STB_WEAK &&
                          get_symbol_type(symbol) == STT_FUNC && symbol_is_public(symbol);
    void *host_address =
        is_preemptible ? linker->import(get_symbol_name(unit, symbol), true) : nullptr;
    return host_address ? (uintptr_t)host_address : elf_get_symbol_address(unit->elf, symbol);
}

static int resolve_symbol(const struct linker *linker, const struct unit *unit, size_t index,
                          struct relocation *relocation)
{
    if (index >= unit->symbols.count)
        return fail("a relocation refers to symbol %zu of %zu", index, unit->symbols.count);
    const elf_symbol *symbol = &unit->symbols.items[index];
    const char *name = get_symbol_name(unit, symbol);
    relocation->slot = (uintptr_t *)(linker->image->start + unit->slots) + index;
    relocation->stub = linker->image->start + unit->stubs + index * STUB_SIZE;
    struct definition *definition = nullptr;
    if (get_symbol_binding(symbol) != STB_LOCAL)
        HASH_FIND_STR(linker->definitions, name, definition);
    if (definition) {
        unit = definition->unit;
        symbol = definition->symbol;
    }
    relocation->is_function = get_symbol_type(symbol) == STT_FUNC;
    relocation->is_public = symbol_is_public(symbol) || symbol->st_shndx == SHN_UNDEF;
    if (symbol->st_shndx != SHN_UNDEF && !image_is_overridden(unit->elf, name, symbol))
        relocation->symbol = get_definition_address(linker, unit, symbol);
    else if (string_equal(name, "_GLOBAL_OFFSET_TABLE_"))
        relocation->symbol = relocation->context->got;
    else if (string_equal(name, "__dso_handle"))
        relocation->symbol = (uintptr_t)linker->image->start;
    else if (*relocation->slot ||
             image_import_symbol(linker->import, name, symbol, relocation->slot) == 0)
        relocation->symbol = *relocation->slot; /* the slot caches the lookup */
    else
        return -1;
    return 0;
}

static int relocate_section(const struct linker *linker, const struct unit *unit,
                            const elf_section *relocation_section)
{
    const struct elf *elf = unit->elf;
    size_t size = relocation_section->sh_type == SHT_RELA ? sizeof(ELF(Rela)) : sizeof(ELF(Rel));
    size_t count = relocation_section->sh_size / size;
    const char *entries = elf_get_table(elf, relocation_section->sh_offset, count, size);
    if (!entries || relocation_section->sh_info >= elf->section_count)
        return fail("the relocation table is damaged");
    const elf_section *target = &elf->sections[relocation_section->sh_info];
    if (!is_loaded(target))
        return 0;
    AUTO_FREE struct relocation *relocations = calloc(count + 1, sizeof *relocations);
    if (!relocations)
        return fail_out_of_memory();
    char *start = linker->image->start;
    struct section_context context = {relocations, count, .got = (uintptr_t)(start + unit->slots),
                                      start, start + linker->veneers};
    for (size_t i = 0; i < count; i++) {
        ELF(Rela) entry = {};
        memcpy(&entry, entries + i * size, size);
        if (entry.r_offset >= target->sh_size)
            return fail("a relocation lies outside its section");
        relocations[i] = (struct relocation){&context, (uint32_t)RELOCATION_TYPE(entry.r_info),
                                             address_to_pointer(target->sh_addr + entry.r_offset),
                                             .addend = entry.r_addend};
        /* Type 0 is a no-op, with which ARM objects refer to their unwinder. */
        if (relocations[i].type &&
            resolve_symbol(linker, unit, RELOCATION_SYMBOL(entry.r_info), &relocations[i]) < 0)
            return -1;
    }
    for (size_t i = 0; i < count; i++) {
        enum relocation_status status = linker->processor->apply_relocation(&relocations[i]);
        if (status != RELOCATION_APPLIED)
            return reject_relocation(linker->processor, relocations[i].type, status);
    }
    return 0;
}

static int link_units(struct linker *linker)
{
    if (!linker->processor)
        return fail_with_code(ERROR_UNSUPPORTED_OBJECT,
                              "rpcstack's loader does not know this processor");
    FOR_EACH_UNIT (linker, unit) {
        struct elf *elf = unit->elf = &linker->image->files[unit - linker->units].elf;
        if (elf_open(elf, elf->bytes, elf->size) < 0)
            return -1;
        if (elf->header->e_type != ET_REL)
            return fail_with_code(ERROR_UNSUPPORTED_OBJECT, "the ELF file is not an object file");
        unit->symbols = elf_get_symbols(elf, SHT_SYMTAB);
    }
    if (lay_out_image(linker) < 0)
        return -1;
    FOR_EACH_UNIT (linker, unit) {
        copy_sections(linker, unit->elf);
        for (size_t i = 0; i < unit->symbols.count; i++)
            if (define_symbol(linker, unit, &unit->symbols.items[i]) < 0)
                return -1;
    }
    FOR_EACH_UNIT (linker, unit)
        FOR_EACH_SECTION (unit->elf, section)
            if ((section->sh_type == SHT_RELA || section->sh_type == SHT_REL) &&
                relocate_section(linker, unit, section) < 0)
                return -1;
    char *start = linker->image->start;
    size_t code = (size_t)linker->segment_ends[SEGMENT_CODE],
           constants = (size_t)linker->segment_ends[SEGMENT_CONSTANTS] - code;
    if (make_executable(start, code) < 0 || mprotect(start + code, constants, PROT_READ) < 0)
        return fail_with_code(ERROR_UNSUPPORTED_OBJECT,
                              "cannot make the module's memory executable: %m");
    return 0;
}

struct image *link_objects(const char *name, struct archive_member *members, size_t count,
                           const struct processor *processor, symbol_resolver *import)
{
    AUTO_FREE struct unit *units = check_allocation(calloc(count + 1, sizeof *units));
    struct linker linker = {image_new(name, count), processor, import, units};
    for (size_t i = 0; i < count; i++) {
        linker.image->files[i].elf = (struct elf){members[i].bytes, members[i].size};
        members[i].bytes = nullptr;
    }
    int status = link_units(&linker);
    struct definition *definition = linker.definitions;
    HASH_CLEAR(hh, linker.definitions);
    for (struct definition *next; definition; definition = next) {
        if (status == 0 && symbol_is_public(definition->symbol))
            image_add_export(linker.image, definition->hh.key,
                             elf_get_symbol_address(definition->unit->elf, definition->symbol));
        next = definition->hh.next;
        free(definition);
    }
    if (status == 0)
        return linker.image;
    image_close(linker.image);
    return nullptr;
}
