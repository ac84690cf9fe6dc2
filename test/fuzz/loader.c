/* Loads arbitrary bytes as an object and as a library, for the processor that they name. */
#include "fuzz.h"

#include "runtime/loader/objects.h"
#include "runtime/loader/processor.h"
#include "runtime/loader/shared.h"

static void *resolve_symbol(const char *name, bool has_weak_definition)
{
    return has_weak_definition || *name == 'x' ? nullptr : (void *)resolve_symbol;
}

static char *copy_bytes(const char *data, size_t size)
{
    char *bytes = check_allocation(calloc(1, size + 1));
    return memcpy(bytes, data, size);
}

static void inspect_image(struct image *image)
{
    if (!image)
        return;
    uintptr_t address = (uintptr_t)image_find_symbol(image, "f");
    elf_find_function(&image->files->elf, &address);
    image_close(image);
}

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    elf_header header = {};
    memcpy(&header, data, MIN(size, sizeof header));
    const struct processor *processor = header.e_machine == EM_AARCH64 ? &aarch64_processor
                                        : header.e_machine == EM_RISCV ? &riscv64_processor
                                        : header.e_machine == EM_ARM   ? &arm_processor
                                                                       : &x86_64_processor;
    struct archive_member members[] = {{nullptr, copy_bytes(data, size), size},
                                       {nullptr, copy_bytes(data, size), size}};
    check_processor(members->bytes, size);
    inspect_image(link_objects("objects", members, 1 + size % 2, processor, resolve_symbol));
    free(members[1].bytes);
    inspect_image(load_shared("library", copy_bytes(data, size), size, processor, resolve_symbol));
    return 0;
}
