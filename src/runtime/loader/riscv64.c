/* The relocations of position-independent code for 64-bit RISC-V. Nothing is relaxed. */
#include "runtime/loader/relocation.h"

#include <elf.h>

enum { GOT32_PCREL = 41, IRELATIVE = 58, PLT32 = 59 };

/* auipc t3, 0; ld t3, 16(t3); jr t3; nop */
static const uint32_t jump[] = {0x00000e17, 0x010e3e03, 0x000e0067, 0x00000013};

/* Bits `high` to `low` of `value`, moved so that the lowest is at bit `shift`. */
static uint64_t extract_bits(uint64_t value, unsigned high, unsigned low, unsigned shift)
{
    return (value >> low & ((2U << (high - low)) - 1)) << shift;
}

static enum relocation_status write_high_part(char *location, uint64_t distance)
{
    return fits_signed(distance + 0x800, 32)
               ? patch_instruction(location, 0xfffff000, distance + 0x800)
               : RELOCATION_OUT_OF_RANGE;
}

static uint64_t get_high_part_distance(const struct relocation *relocation)
{
    uint64_t target = relocation->type == R_RISCV_GOT_HI20
                          ? fill_got_slot(relocation, relocation->symbol)
                          : relocation->symbol;
    return target + (uint64_t)relocation->addend - (uintptr_t)relocation->location;
}

/* A low part's symbol is the instruction with the high part, so search outward from here. */
static enum relocation_status write_low_part(const struct relocation *relocation)
{
    const struct section_context *context = relocation->context;
    size_t own_index = (size_t)(relocation - context->relocations);
    for (size_t step = 1; step < 2 * context->count; step++) {
        size_t index = step % 2 ? own_index - (step + 1) / 2 : own_index + step / 2;
        const struct relocation *high =
            index < context->count ? &context->relocations[index] : relocation;
        if ((uintptr_t)high->location != relocation->symbol ||
            (high->type != R_RISCV_GOT_HI20 && high->type != R_RISCV_PCREL_HI20))
            continue;
        uint64_t low = get_high_part_distance(high);
        return relocation->type == R_RISCV_PCREL_LO12_I
                   ? patch_instruction(relocation->location, 0xfff00000, low << 20)
                   : patch_instruction(relocation->location, 0xfe000f80,
                                       extract_bits(low, 11, 5, 25) | extract_bits(low, 4, 0, 7));
    }
    return RELOCATION_OUT_OF_RANGE;
}

static enum relocation_status write_branch(const struct relocation *relocation, uint64_t distance)
{
    static const struct {
        uint32_t type, range_bits, mask;
    } forms[] = {{R_RISCV_BRANCH, 13, 0xfe000f80},
                 {R_RISCV_JAL, 21, 0xfffff000},
                 {R_RISCV_RVC_BRANCH, 9, 0x1c7c},
                 {R_RISCV_RVC_JUMP, 12, 0x1ffc}};
    uint64_t fields[] = {
        extract_bits(distance, 12, 12, 31) | extract_bits(distance, 10, 5, 25) |
            extract_bits(distance, 4, 1, 8) | extract_bits(distance, 11, 11, 7),
        extract_bits(distance, 20, 20, 31) | extract_bits(distance, 10, 1, 21) |
            extract_bits(distance, 11, 11, 20) | extract_bits(distance, 19, 12, 12),
        extract_bits(distance, 8, 8, 12) | extract_bits(distance, 4, 3, 10) |
            extract_bits(distance, 7, 6, 5) | extract_bits(distance, 2, 1, 3) |
            extract_bits(distance, 5, 5, 2),
        extract_bits(distance, 11, 11, 12) | extract_bits(distance, 4, 4, 11) |
            extract_bits(distance, 9, 8, 9) | extract_bits(distance, 10, 10, 8) |
            extract_bits(distance, 6, 6, 7) | extract_bits(distance, 7, 7, 6) |
            extract_bits(distance, 3, 1, 3) | extract_bits(distance, 5, 5, 2),
    };
    for (size_t i = 0; i < COUNT(forms); i++)
        if (forms[i].type == relocation->type && fits_signed(distance, forms[i].range_bits))
            return patch_instruction(relocation->location, forms[i].mask, fields[i]);
    return RELOCATION_OUT_OF_RANGE;
}

static enum relocation_status apply_relocation(const struct relocation *relocation)
{
    uint64_t addend = (uint64_t)relocation->addend, pc = (uintptr_t)relocation->location,
             target = relocation->symbol + addend, old_value;
    memcpy(&old_value, relocation->location, sizeof old_value);
    switch (relocation->type) {
    case R_RISCV_NONE:
    case R_RISCV_RELAX:
    case R_RISCV_ALIGN:
        return RELOCATION_APPLIED;
    case R_RISCV_64:
        return write_bytes(relocation->location, target, 8);
    case R_RISCV_32:
        return target >> 32 ? RELOCATION_OUT_OF_RANGE
                            : write_bytes(relocation->location, target, 4);
    case R_RISCV_32_PCREL:
        return write_signed32(relocation->location, target - pc);
    case PLT32:
        return write_signed32(relocation->location,
                              get_call_target(relocation, jump, sizeof jump) + addend - pc);
    case GOT32_PCREL:
        return write_signed32(relocation->location,
                              fill_got_slot(relocation, relocation->symbol) + addend - pc);
    case R_RISCV_CALL:
    case R_RISCV_CALL_PLT:
        target = get_call_target(relocation, jump, sizeof jump) + addend;
        patch_instruction(relocation->location + 4, 0xfff00000, (target - pc) << 20);
        return write_high_part(relocation->location, target - pc);
    case R_RISCV_GOT_HI20:
    case R_RISCV_PCREL_HI20:
        return write_high_part(relocation->location, get_high_part_distance(relocation));
    case R_RISCV_PCREL_LO12_I:
    case R_RISCV_PCREL_LO12_S:
        return write_low_part(relocation);
    case R_RISCV_BRANCH:
    case R_RISCV_JAL:
    case R_RISCV_RVC_BRANCH:
    case R_RISCV_RVC_JUMP:
        return write_branch(relocation, target - pc);
    case R_RISCV_ADD8 ... R_RISCV_ADD64:
        return write_bytes(relocation->location, old_value + target,
                           (size_t)1 << (relocation->type - R_RISCV_ADD8));
    case R_RISCV_SUB8 ... R_RISCV_SUB64:
        return write_bytes(relocation->location, old_value - target,
                           (size_t)1 << (relocation->type - R_RISCV_SUB8));
    case R_RISCV_SET8 ... R_RISCV_SET32:
        return write_bytes(relocation->location, target,
                           (size_t)1 << (relocation->type - R_RISCV_SET8));
    case R_RISCV_SET6:
        return patch_instruction(relocation->location, 0x3f, target);
    case R_RISCV_SUB6:
        return patch_instruction(relocation->location, 0x3f, old_value - target);
    default:
        return RELOCATION_UNSUPPORTED;
    }
}

static const struct relocation_name rejected_types[] = {NAMED(R_RISCV_32),
                                                        NAMED(R_RISCV_HI20),
                                                        NAMED(R_RISCV_LO12_I),
                                                        NAMED(R_RISCV_LO12_S),
                                                        NAMED(R_RISCV_PCREL_HI20),
                                                        NAMED(R_RISCV_COPY),
                                                        {IRELATIVE, "R_RISCV_IRELATIVE"},
                                                        NAMED(R_RISCV_TLS_GD_HI20),
                                                        NAMED(R_RISCV_TLS_GOT_HI20),
                                                        NAMED(R_RISCV_TPREL_HI20),
                                                        NAMED(R_RISCV_TLS_DTPMOD64),
                                                        NAMED(R_RISCV_TLS_TPREL64),
                                                        {}};

const struct processor riscv64_processor = {R_RISCV_64,       R_RISCV_64,       R_RISCV_JUMP_SLOT,
                                            R_RISCV_RELATIVE, apply_relocation, rejected_types};
