/* Compares a module's ELF header with this program's. */
#include "runtime/loader/processor.h"

#include "base/error.h"

#include <fcntl.h>

#if defined(__x86_64__) && defined(__LP64__)
const struct processor *const native_processor = &x86_64_processor;
#elif defined(__aarch64__)
const struct processor *const native_processor = &aarch64_processor;
#elif defined(__arm__)
const struct processor *const native_processor = &arm_processor;
#elif defined(__riscv) && defined(__LP64__)
const struct processor *const native_processor = &riscv64_processor;
#else
const struct processor *const native_processor;
#endif

enum { RISCV_FLOAT_ABI = 6, RISCV_DOUBLE = 4 };
enum { ARM_TAG_FILE = 1, ARM_TAG_VFP_ARGUMENTS = 28, ARM_TAG_COMPATIBILITY = 32 };

/* The first part of a target triple. 32-bit and 64-bit headers are identical up to e_machine. */
static char *get_architecture_name(const elf_header *header)
{
    static const struct {
        int machine;
        const char *name_32, *name_64;
    } names[] = {{EM_X86_64, "x32", "x86_64"},
                 {EM_AARCH64, "aarch64_32", "aarch64"},
                 {EM_RISCV, "riscv32", "riscv64"},
                 {EM_386, "i686"},
                 {EM_ARM, "arm"},
                 {EM_QDSP6, "hexagon"}};
    bool is_64_bit = header->e_ident[EI_CLASS] == ELFCLASS64;
    for (size_t i = 0; i < COUNT(names); i++) {
        const char *name = is_64_bit ? names[i].name_64 : names[i].name_32;
        if (names[i].machine == header->e_machine && name)
            return copy_string(name);
    }
    return format_string("%d-bit ELF machine %d", is_64_bit ? 64 : 32, header->e_machine);
}

/* nullptr if the header does not specify it. */
static const char *get_header_float_abi(const elf_header *header)
{
    uint32_t flags = header->e_flags;
    if (header->e_machine == EM_RISCV)
        return (flags & RISCV_FLOAT_ABI) == RISCV_DOUBLE ? "hard" : "soft";
    if (header->e_machine != EM_ARM)
        return nullptr;
    return flags & EF_ARM_ABI_FLOAT_HARD   ? "hard"
           : flags & EF_ARM_ABI_FLOAT_SOFT ? "soft"
                                           : nullptr;
}

/* Tags before ARM_TAG_VFP_ARGUMENTS take one byte, and so do their values, except for strings. */
static const char *get_attribute_float_abi(const char *position, const char *end)
{
    static const char vendor[] = {'a', 'e', 'a', 'b', 'i', 0, ARM_TAG_FILE};
    if (end - position < 16 || memcmp(position + 5, vendor, sizeof vendor) != 0)
        return nullptr;
    for (position += 16; end - position >= 2; position++) {
        int tag = (unsigned char)*position++;
        if (tag == ARM_TAG_VFP_ARGUMENTS)
            return *position == 1 ? "hard" : *position == 0 ? "soft" : nullptr;
        position += tag == ARM_TAG_COMPATIBILITY;
        if (tag == 4 || tag == 5 || tag == ARM_TAG_COMPATIBILITY || (tag > 32 && tag % 2))
            position += strnlen(position, (size_t)(end - position));
        if (position == end)
            break;
    }
    return "soft";
}

/* nullptr for an object without code, which is compatible with any ABI. */
static const char *get_float_abi(const char *bytes, size_t size)
{
    const elf_header *header = (const elf_header *)bytes;
    const char *abi = get_header_float_abi(header);
    struct elf elf;
    if (header->e_type != ET_REL || elf_open(&elf, (char *)bytes, size) < 0)
        return abi;
    bool has_code = false;
    FOR_EACH_SECTION (&elf, section) {
        has_code |= section->sh_flags & SHF_EXECINSTR && section->sh_size > 0;
        if (header->e_machine == EM_ARM && section->sh_type == SHT_ARM_ATTRIBUTES)
            abi = get_attribute_float_abi(bytes + section->sh_offset,
                                          bytes + section->sh_offset + section->sh_size);
    }
    return has_code ? abi : nullptr;
}

static char *get_platform_name(const char *bytes)
{
    uint32_t magic = read_uint32(bytes);
    if (magic == 0xfeedfacf)
        return copy_string("macOS or iOS");
    if ((magic & 0xffff) == 0x8664 || (magic & 0xffff) == 0xaa64)
        return copy_string("Windows");
    return memcmp(bytes, ELFMAG, SELFMAG) == 0 ? get_architecture_name((const elf_header *)bytes)
                                               : nullptr;
}

int check_processor(const char *bytes, size_t size)
{
    AUTO_FREE char *module_platform =
        size < sizeof(elf_header) ? nullptr : get_platform_name(bytes);
    if (!module_platform)
        return 0;
    AUTO_FREE char *server_platform = get_architecture_name(&executable_header);
    bool is_arm = executable_header.e_machine == EM_ARM;
    if (!string_equal(module_platform, server_platform))
        return fail("the module was compiled for %s, but this server is %s; set the target's "
                    "mtriple to %s%s",
                    module_platform, server_platform, server_platform,
                    is_arm ? "v7a-linux-gnueabihf" : "-linux-gnu");
    const char *module_abi = get_float_abi(bytes, size),
               *server_abi = get_header_float_abi(&executable_header);
    if (module_abi && server_abi && !string_equal(module_abi, server_abi))
        return fail(
            "the module was compiled for the %s float ABI, but this server has the %s one; set the "
            "target's %s to %s",
            module_abi, server_abi, is_arm ? "mfloat-abi" : "mabi",
            is_arm                             ? server_abi
            : string_equal(server_abi, "hard") ? "lp64d"
                                               : "lp64");
    return 0;
}

int check_processor_of_file(const char *path)
{
    elf_header header;
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return file >= 0 && read(file, &header, sizeof header) == sizeof header
               ? check_processor((const char *)&header, sizeof header)
               : 0;
}

int reject_relocation(const struct processor *processor, uint32_t type,
                      enum relocation_status status)
{
    const struct relocation_name *entry = processor->rejected_types;
    while (entry->name && entry->type != type)
        entry++;
    AUTO_FREE char *name =
        entry->name ? copy_string(entry->name) : format_string("number %u", type);
    return fail_with_code(
        ERROR_UNSUPPORTED_OBJECT, "the module has a relocation of type %s, which %s", name,
        status == RELOCATION_OUT_OF_RANGE ? "cannot reach its target; compile it with -fPIC"
                                          : "rpcstack's loader does not apply");
}
