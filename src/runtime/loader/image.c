/* An image's memory, exports, constructors and debugger registration. */
#include "runtime/loader/image.h"

#include "base/error.h"
#include "os/memory.h"
#include "os/symbols.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <utlist.h>

/* The range of 32-bit PC-relative addressing. */
constexpr uint64_t IMAGE_MAX = INT32_MAX - MIB(4);

enum { DEBUGGER_ADD = 1, DEBUGGER_REMOVE };

static struct image *started_images;

/* GDB finds these two by name, and sets a breakpoint in the function. */
__attribute__((visibility("default"))) struct {
    uint32_t version, action;
    struct debugger_entry *relevant_entry, *first;
} debugger __asm__("__jit_debug_descriptor") = {1};

__attribute__((visibility("default"), noinline)) void
trap_to_debugger() __asm__("__jit_debug_register_code");

void trap_to_debugger()
{
    __asm__ volatile("" : : "r"(&debugger) : "memory");
}

static void notify_debugger(struct debugger_entry *entry, uint32_t action)
{
    if (action == DEBUGGER_ADD) {
        entry->next = debugger.first;
        debugger.first = entry;
    } else {
        *(entry->prev ? &entry->prev->next : &debugger.first) = entry->next;
    }
    if (entry->next)
        entry->next->prev = action == DEBUGGER_ADD ? entry : entry->prev;
    debugger.relevant_entry = entry;
    debugger.action = action;
    trap_to_debugger();
}

struct image *image_new(const char *name, size_t file_count)
{
    struct image *image =
        check_allocation(calloc(1, sizeof *image + file_count * sizeof *image->files));
    image->name = copy_string(name);
    image->file_count = file_count;
    return image;
}

void image_close(struct image *image)
{
    if (started_images)
        LL_DELETE(started_images, image);
    struct export *export = image->exports;
    HASH_CLEAR(hh, image->exports);
    for (struct export *next; export; export = next) {
        next = export->hh.next;
        free(export);
    }
    for (struct image_file *file = image->files; file < image->files + image->file_count; file++) {
        if (file->entry.bytes)
            notify_debugger(&file->entry, DEBUGGER_REMOVE);
        free(file->elf.bytes);
    }
    if (image->handle)
        dlclose(image->handle);
    if (image->start)
        munmap(image->start, image->size);
    free(image->name);
    free(image);
}

void *image_find_symbol(const struct image *image, const char *name)
{
    if (image->handle)
        return find_library_symbol(image->handle, name);
    struct export *export;
    HASH_FIND_STR(image->exports, name, export);
    return export ? export->address : nullptr;
}

int image_reserve(struct image *image, uint64_t size, size_t alignment)
{
    if (size > IMAGE_MAX)
        return fail("the module needs %ju bytes, over the limit of 2 GiB in memory",
                    (uintmax_t)size);
    size_t page_size = (size_t)getpagesize(), slack = MAX(alignment, page_size) - page_size;
    image->size = roundup((size_t)size + sizeof(uint64_t), page_size);
    char *memory = grow_pages(nullptr, 0, image->size + slack);
    if (!memory)
        return fail("cannot allocate %zu bytes for the module: %m", image->size);
    size_t leading_size = -(uintptr_t)memory % (slack + page_size);
    image->start = memory + leading_size;
    if (leading_size > 0)
        munmap(memory, leading_size);
    if (slack > leading_size)
        munmap(image->start + image->size, slack - leading_size);
    return 0;
}

/* The file stays in memory for its symbols, so discard its copy of large data such as weights. */
void image_copy_section(char *target, char *contents, size_t size)
{
    for (size_t offset = 0, chunk_size; offset < size; offset += chunk_size) {
        chunk_size = MIN(size - offset, MIB(4));
        memcpy(target + offset, contents + offset, chunk_size);
        if (chunk_size == MIB(4))
            discard_pages(contents + offset, chunk_size);
    }
}

void image_add_export(struct image *image, const char *name, uintptr_t address)
{
    struct export *export = NEW(struct export);
    *export = (struct export){name, address_to_pointer(address)};
    HASH_ADD_KEYPTR(hh, image->exports, name, strlen(name), export);
}

int image_check_section(const struct elf *elf, const elf_section *section)
{
    const char *name = elf_get_section_name(elf, section);
    const char *feature = section->sh_flags & SHF_TLS              ? "thread-local variables"
                          : skip_prefix(name, ".gcc_except_table") ? "C++ exceptions"
                          : skip_prefix(name, ".init_array.") || skip_prefix(name, ".ctors")
                              ? "constructors with priorities"
                              : nullptr;
    if (feature)
        return fail_with_code(ERROR_UNSUPPORTED_OBJECT,
                              "the module uses %s, which rpcstack's loader lacks", feature);
    return 0;
}

/*
 * TVM's half-precision helpers use integer registers, but on RISC-V, LLVM 17 and later call them
 * with floating-point registers. Earlier releases of LLVM name the base instruction set "i2p0".
 */
bool image_is_overridden(const struct elf *elf, const char *name, const elf_symbol *symbol)
{
    enum { RISCV_ATTRIBUTES = 0x70000003 };
    if (elf->header->e_machine != EM_RISCV || get_symbol_binding(symbol) != STB_WEAK ||
        !(string_equal(name, "__extendhfsf2") || string_equal(name, "__truncsfhf2")))
        return false;
    FOR_EACH_SECTION (elf, section)
        if (section->sh_type == RISCV_ATTRIBUTES)
            return !memmem(elf->bytes + section->sh_offset, section->sh_size, "i2p0", 4);
    return false;
}

int image_import_symbol(symbol_resolver *import, const char *name, const elf_symbol *symbol,
                        uintptr_t *address)
{
    *address = *name ? (uintptr_t)import(name, false) : 0;
    if (*address || !*name || get_symbol_binding(symbol) == STB_WEAK)
        return 0;
    return fail_with_code(ERROR_UNSUPPORTED_OBJECT, "undefined symbol: %s", name);
}

static void run_constructors(const elf_section *section)
{
    for (size_t i = 0; i < section->sh_size / sizeof(uintptr_t); i++) {
        uintptr_t constructor;
        memcpy(&constructor, address_to_pointer(section->sh_addr + i * sizeof constructor),
               sizeof constructor);
        if (constructor != 0 && constructor != UINTPTR_MAX) /* Android's sentinels */
            ((void (*)())address_to_pointer(constructor))();
    }
}

const struct image *get_started_images()
{
    return started_images;
}

void image_start(struct image *image)
{
    LL_PREPEND(started_images, image);
    for (struct image_file *file = image->files; file < image->files + image->file_count; file++) {
        file->entry = (struct debugger_entry){.bytes = file->elf.bytes, .size = file->elf.size};
        notify_debugger(&file->entry, DEBUGGER_ADD);
    }
    for (size_t i = 0; i < image->file_count; i++)
        FOR_EACH_SECTION (&image->files[i].elf, section)
            if (section->sh_type == SHT_INIT_ARRAY && section->sh_flags & SHF_ALLOC)
                run_constructors(section);
}
