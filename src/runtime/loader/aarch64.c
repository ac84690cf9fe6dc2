/* The relocations of position-independent code for 64-bit ARM. */
#include "runtime/loader/relocation.h"

#include <elf.h>

enum { PLT32 = 314, GOTPCREL32 = 315, IRELATIVE = 1032 };

static const uint32_t jump[] = {0x58000050, 0xd61f0200}; /* ldr x16, .+8; br x16 */

static uint64_t get_page_address(uint64_t address)
{
    return address & ~(uint64_t)0xfff;
}

/* Writes `distance`, in instructions, to the field of `bits` bits that starts at `first_bit`. */
static enum relocation_status write_distance(char *location, uint64_t distance, unsigned bits,
                                             unsigned first_bit)
{
    if (!fits_signed(distance, bits + 2) || distance % 4)
        return RELOCATION_OUT_OF_RANGE;
    return patch_instruction(location, ((1U << bits) - 1) << first_bit, distance >> 2 << first_bit);
}

static enum relocation_status write_adr(char *location, uint64_t value)
{
    return fits_signed(value, 21)
               ? patch_instruction(location, 0x60ffffe0,
                                   (value & 3) << 29 | (value >> 2 & 0x7ffff) << 5)
               : RELOCATION_OUT_OF_RANGE;
}

/*
 * Cortex-A53 erratum 843419: an ADRP in the last two words of a page can compute a wrong address.
 * Replace it with a branch to a veneer that loads the same value.
 */
static enum relocation_status write_page_address(const struct relocation *relocation,
                                                 uint64_t target)
{
    const struct section_context *context = relocation->context;
    uint64_t pc = (uintptr_t)relocation->location;
    if ((pc & 0xfff) < 0xff8 || relocation->location >= context->veneers)
        return write_adr(
            relocation->location,
            (uint64_t)((int64_t)(get_page_address(target) - get_page_address(pc)) >> 12));
    char *veneer =
        context->veneers + (relocation->location - context->code) / 4096 * STUB_SIZE + (pc & 4) * 4;
    /* ldr xN, .+8; b back */
    uint32_t veneer_code[] = {0x58000040 | (read_uint32(relocation->location) & 31), 0x14000000};
    uint64_t veneer_distance =
        make_stub(veneer, veneer_code, sizeof veneer_code, (uintptr_t)get_page_address(target)) -
        pc;
    write_bytes(relocation->location, veneer_code[1], 4);
    write_distance(veneer + 4, -veneer_distance, 26, 0);
    return write_distance(relocation->location, veneer_distance, 26, 0);
}

/* Writes the offset of `address` in its page, in units of 1 << scale bytes. */
static enum relocation_status write_page_offset(char *location, uint64_t address, unsigned scale)
{
    return address % (1U << scale)
               ? RELOCATION_OUT_OF_RANGE
               : patch_instruction(location, 0xfff << 10, (address & 0xfff) >> scale << 10);
}

static enum relocation_status apply_relocation(const struct relocation *relocation)
{
    uint64_t addend = (uint64_t)relocation->addend, pc = (uintptr_t)relocation->location,
             target = relocation->symbol + addend;
    switch (relocation->type) {
    case R_AARCH64_NONE:
        return RELOCATION_APPLIED;
    case R_AARCH64_ABS64:
        return write_bytes(relocation->location, target, 8);
    case R_AARCH64_ABS32:
        return target >> 32 ? RELOCATION_OUT_OF_RANGE
                            : write_bytes(relocation->location, target, 4);
    case R_AARCH64_PREL64:
        return write_bytes(relocation->location, target - pc, 8);
    case R_AARCH64_PREL32:
        return write_signed32(relocation->location, target - pc);
    case PLT32:
        return write_signed32(relocation->location,
                              get_call_target(relocation, jump, sizeof jump) + addend - pc);
    case R_AARCH64_MOVW_UABS_G0_NC:
    case R_AARCH64_MOVW_UABS_G1_NC:
    case R_AARCH64_MOVW_UABS_G2_NC:
    case R_AARCH64_MOVW_UABS_G3:
        return patch_instruction(relocation->location, 0xffff << 5,
                                 target >> (relocation->type - R_AARCH64_MOVW_UABS_G0) / 2 * 16
                                               << 5);
    case R_AARCH64_CALL26:
    case R_AARCH64_JUMP26:
        return write_distance(relocation->location,
                              get_call_target(relocation, jump, sizeof jump) + addend - pc, 26, 0);
    case R_AARCH64_CONDBR19:
    case R_AARCH64_LD_PREL_LO19:
        return write_distance(relocation->location, target - pc, 19, 5);
    case R_AARCH64_TSTBR14:
        return write_distance(relocation->location, target - pc, 14, 5);
    case R_AARCH64_ADR_PREL_LO21:
        return write_adr(relocation->location, target - pc);
    case R_AARCH64_ADR_PREL_PG_HI21:
    case R_AARCH64_ADR_PREL_PG_HI21_NC:
        return write_page_address(relocation, target);
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC:
        return write_page_offset(relocation->location, target, 0);
    case R_AARCH64_LDST16_ABS_LO12_NC:
        return write_page_offset(relocation->location, target, 1);
    case R_AARCH64_LDST32_ABS_LO12_NC:
        return write_page_offset(relocation->location, target, 2);
    case R_AARCH64_LDST64_ABS_LO12_NC:
        return write_page_offset(relocation->location, target, 3);
    case R_AARCH64_LDST128_ABS_LO12_NC:
        return write_page_offset(relocation->location, target, 4);
    default:
        break;
    }
    /* The remaining types use the symbol's single slot, which cannot include an addend. */
    uint64_t slot = fill_got_slot(relocation, relocation->symbol),
             got_offset = slot - get_page_address(relocation->context->got);
    if (relocation->type == GOTPCREL32)
        return write_signed32(relocation->location, slot + addend - pc);
    switch (addend ? R_AARCH64_NONE : relocation->type) {
    case R_AARCH64_ADR_GOT_PAGE:
        return write_page_address(relocation, slot);
    case R_AARCH64_LD64_GOT_LO12_NC:
        return write_page_offset(relocation->location, slot, 3);
    case R_AARCH64_GOT_LD_PREL19:
        return write_distance(relocation->location, slot - pc, 19, 5);
    case R_AARCH64_LD64_GOTPAGE_LO15:
        return got_offset >> 15
                   ? RELOCATION_OUT_OF_RANGE
                   : patch_instruction(relocation->location, 0xfff << 10, got_offset >> 3 << 10);
    default:
        return RELOCATION_UNSUPPORTED;
    }
}

static const struct relocation_name rejected_types[] = {NAMED(R_AARCH64_ABS32),
                                                        NAMED(R_AARCH64_ABS16),
                                                        NAMED(R_AARCH64_PREL16),
                                                        NAMED(R_AARCH64_ADR_PREL_PG_HI21),
                                                        NAMED(R_AARCH64_COPY),
                                                        {IRELATIVE, "R_AARCH64_IRELATIVE"},
                                                        NAMED(R_AARCH64_TLSDESC),
                                                        NAMED(R_AARCH64_TLSDESC_ADR_PAGE21),
                                                        NAMED(R_AARCH64_TLSGD_ADR_PAGE21),
                                                        NAMED(R_AARCH64_TLSIE_ADR_GOTTPREL_PAGE21),
                                                        NAMED(R_AARCH64_TLSLE_ADD_TPREL_HI12),
                                                        NAMED(R_AARCH64_TLS_DTPMOD),
                                                        NAMED(R_AARCH64_TLS_TPREL),
                                                        {}};

const struct processor aarch64_processor = {R_AARCH64_ABS64,     R_AARCH64_GLOB_DAT,
                                            R_AARCH64_JUMP_SLOT, R_AARCH64_RELATIVE,
                                            apply_relocation,    rejected_types};
