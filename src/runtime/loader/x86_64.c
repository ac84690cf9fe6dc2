/* The relocations of position-independent code for x86-64. */
#include "runtime/loader/relocation.h"

#include <elf.h>

enum { CODE_4_GOTPCRELX = 43 };

static const uint8_t jump[] = {0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc}; /* jmp *2(%rip) */

static enum relocation_status apply_relocation(const struct relocation *relocation)
{
    uint64_t addend = (uint64_t)relocation->addend, pc = (uintptr_t)relocation->location,
             got = relocation->context->got;
    uint64_t target = relocation->symbol + addend;
    switch (relocation->type) {
    case R_X86_64_NONE:
        return RELOCATION_APPLIED;
    case R_X86_64_64:
        return write_bytes(relocation->location, target, 8);
    case R_X86_64_32:
        return target >> 32 ? RELOCATION_OUT_OF_RANGE
                            : write_bytes(relocation->location, target, 4);
    case R_X86_64_32S:
        return write_signed32(relocation->location, target);
    case R_X86_64_PC32:
        return write_signed32(relocation->location, target - pc);
    case R_X86_64_PC64:
        return write_bytes(relocation->location, target - pc, 8);
    case R_X86_64_PLT32:
        return write_signed32(relocation->location,
                              get_call_target(relocation, jump, sizeof jump) + addend - pc);
    case R_X86_64_PLTOFF64:
        return write_bytes(relocation->location,
                           get_call_target(relocation, jump, sizeof jump) + addend - got, 8);
    case R_X86_64_GOTPCREL:
    case R_X86_64_GOTPCRELX:
    case R_X86_64_REX_GOTPCRELX:
    case CODE_4_GOTPCRELX:
        return write_signed32(relocation->location,
                              fill_got_slot(relocation, relocation->symbol) + addend - pc);
    case R_X86_64_GOTPCREL64:
        return write_bytes(relocation->location,
                           fill_got_slot(relocation, relocation->symbol) + addend - pc, 8);
    case R_X86_64_GOT64:
        return write_bytes(relocation->location,
                           fill_got_slot(relocation, relocation->symbol) + addend - got, 8);
    case R_X86_64_GOTOFF64:
        return write_bytes(relocation->location, target - got, 8);
    case R_X86_64_GOTPC32:
        return write_signed32(relocation->location, got + addend - pc);
    case R_X86_64_GOTPC64:
        return write_bytes(relocation->location, got + addend - pc, 8);
    default:
        return RELOCATION_UNSUPPORTED;
    }
}

static const struct relocation_name rejected_types[] = {NAMED(R_X86_64_32),
                                                        NAMED(R_X86_64_32S),
                                                        NAMED(R_X86_64_PC32),
                                                        NAMED(R_X86_64_16),
                                                        NAMED(R_X86_64_PC16),
                                                        NAMED(R_X86_64_8),
                                                        NAMED(R_X86_64_PC8),
                                                        NAMED(R_X86_64_GOT32),
                                                        NAMED(R_X86_64_COPY),
                                                        NAMED(R_X86_64_IRELATIVE),
                                                        NAMED(R_X86_64_SIZE32),
                                                        NAMED(R_X86_64_SIZE64),
                                                        NAMED(R_X86_64_TLSGD),
                                                        NAMED(R_X86_64_TLSLD),
                                                        NAMED(R_X86_64_GOTTPOFF),
                                                        NAMED(R_X86_64_TPOFF32),
                                                        NAMED(R_X86_64_TPOFF64),
                                                        NAMED(R_X86_64_DTPMOD64),
                                                        NAMED(R_X86_64_DTPOFF32),
                                                        NAMED(R_X86_64_DTPOFF64),
                                                        NAMED(R_X86_64_GOTPC32_TLSDESC),
                                                        NAMED(R_X86_64_TLSDESC),
                                                        {}};

const struct processor x86_64_processor = {R_X86_64_64,       R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT,
                                           R_X86_64_RELATIVE, apply_relocation,  rejected_types};
