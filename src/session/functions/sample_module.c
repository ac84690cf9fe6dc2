/* rpcstack.sample_module: an object file for this processor, with which `doctor` tests a device. */
#include "runtime/loader/processor.h"
#include "session/functions/functions.h"

/* A kernel that returns the integer 42. */
#if defined(__x86_64__)
#define CODE "movq $1, (%rcx); movq $42, 8(%rcx); xorl %eax, %eax; ret"
#elif defined(__aarch64__)
#define CODE "mov x0, 1; mov x1, 42; stp x0, x1, [x3]; mov w0, 0; ret"
#elif defined(__arm__)
#define CODE                                                                                       \
    ".arm; mov r0, #1; mov r1, #0; stm r3!, {r0, r1}; mov r0, #42; stm r3, {r0, r1}; mov r0, #0; " \
    "bx lr"
#elif defined(__riscv) && defined(__LP64__)
#define CODE                                                                                       \
    ".option push; .option norelax; li a0, 1; sd a0, 0(a3); li a0, 42; sd a0, 8(a3); li a0, 0; "   \
    "ret; .option pop"
#endif

#ifdef CODE
enum { CODE_SIZE = 32 };
extern const char sample_code[CODE_SIZE] __attribute__((visibility("hidden")));
__asm__(".pushsection .rodata; .balign 16; sample_code: " CODE "; .zero 32; .popsection");

#define NAMES "\0.text\0__tvm_ffi_rpcstack_sample"

struct sample {
    elf_header header;
    elf_section sections[4];
    elf_symbol symbols[2];
    char code[CODE_SIZE], names[sizeof NAMES];
};

#define SECTION_RANGE(archive_member)                                                              \
    .sh_offset = offsetof(struct sample, archive_member), .sh_size = sizeof sample.archive_member

static int get_sample_module(const struct invocation *call)
{
    struct sample sample = {
        .header = {.e_type = ET_REL,
                   .e_machine = executable_header.e_machine,
                   .e_version = EV_CURRENT,
                   .e_flags = executable_header.e_flags,
                   .e_shoff = offsetof(struct sample, sections),
                   .e_ehsize = sizeof(elf_header),
                   .e_shentsize = sizeof(elf_section),
                   .e_shnum = COUNT(sample.sections),
                   .e_shstrndx = 3},
        .sections =
            {
                [1] = {.sh_name = 1,
                       .sh_type = SHT_PROGBITS,
                       .sh_flags = SHF_ALLOC | SHF_EXECINSTR,
                       SECTION_RANGE(code),
                       .sh_addralign = 4},
                [2] = {.sh_type = SHT_SYMTAB,
                       SECTION_RANGE(symbols),
                       .sh_link = 3,
                       .sh_info = 1,
                       .sh_entsize = sizeof(elf_symbol)},
                [3] = {.sh_type = SHT_STRTAB, SECTION_RANGE(names)},
            },
        .symbols[1] = {.st_name = sizeof "\0.text",
                       .st_info = STB_GLOBAL << 4 | STT_FUNC,
                       .st_shndx = 1,
                       .st_size = CODE_SIZE},
        .names = NAMES,
    };
    memcpy(sample.header.e_ident, executable_header.e_ident, EI_OSABI);
    memcpy(sample.code, sample_code, CODE_SIZE);
    return return_blob(call->result, TYPE_BYTES, &sample,
                       offsetof(struct sample, names) + sizeof NAMES);
}

const struct native sample_functions[] = {{"rpcstack.sample_module", "", get_sample_module}, {}};
#else
const struct native sample_functions[] = {{}};
#endif
