/* The relocations of position-independent code for 32-bit ARM, in both of its instruction sets. */
#include "runtime/loader/relocation.h"

#include <elf.h>

/* The C libraries define these under older names. */
enum { THM_CALL = 10, GOTOFF32 = 24, BASE_PREL = 25, GOT_BREL = 26 };

static const uint32_t arm_jump = 0xe51ff004, thumb_jump = 0xf000f8df; /* ldr pc, [the next word] */

static uint32_t extend_sign(uint32_t value, unsigned bits)
{
    return (uint32_t)((int32_t)(value << (32 - bits)) >> (32 - bits));
}

static bool fits_in_bits(uint32_t value, unsigned bits)
{
    return extend_sign(value, bits) == value;
}

/* An odd address is Thumb code. Switching the instruction set needs a stub. */
static uint32_t get_call_distance(const struct relocation *relocation, bool from_thumb)
{
    uintptr_t target = relocation->symbol & ~(uintptr_t)1;
    if (relocation->is_public ||
        (relocation->is_function && (relocation->symbol & 1) != from_thumb))
        target = make_stub(relocation->stub + (from_thumb ? STUB_SIZE / 2 : 0),
                           from_thumb ? &thumb_jump : &arm_jump, 4, relocation->symbol);
    return (uint32_t)(target - (uintptr_t)relocation->location);
}

static enum relocation_status write_branch(const struct relocation *relocation, uint32_t word)
{
    uint32_t distance = get_call_distance(relocation, false) + extend_sign(word << 2, 26);
    uint32_t operation = word >> 28 == 0xf ? 0xeb000000 : word & 0xff000000; /* BLX becomes BL */
    return fits_in_bits(distance, 26)
               ? write_bytes(relocation->location, operation | (distance >> 2 & 0xffffff), 4)
               : RELOCATION_OUT_OF_RANGE;
}

/*
 * A Thumb instruction's first halfword is the low half of `word`. J1 and J2 are XORed with the
 * sign.
 */
static enum relocation_status write_thumb_branch(const struct relocation *relocation, uint32_t word)
{
    uint32_t flip = ~word >> 10 & 1;
    uint32_t addend = (word >> 10 & 1) << 24 | ((word >> 29 & 1) ^ flip) << 23 |
                      ((word >> 27 & 1) ^ flip) << 22 | (word & 0x3ff) << 12 |
                      (word >> 16 & 0x7ff) << 1;
    uint32_t distance = get_call_distance(relocation, true) + extend_sign(addend, 25);
    flip = ~distance >> 24 & 1;
    uint32_t bits = (distance >> 24 & 1) << 10 | (distance >> 12 & 0x3ff) |
                    ((distance >> 23 & 1) ^ flip) << 29 | ((distance >> 22 & 1) ^ flip) << 27 |
                    1 << 28 /* BLX becomes BL */ | (distance >> 1 & 0x7ff) << 16;
    return fits_in_bits(distance, 25) ? patch_instruction(relocation->location, 0x3fff07ff, bits)
                                      : RELOCATION_OUT_OF_RANGE;
}

static enum relocation_status write_thumb_conditional_branch(const struct relocation *relocation,
                                                             uint32_t word)
{
    uint32_t addend = (word >> 10 & 1) << 20 | (word >> 27 & 1) << 19 | (word >> 29 & 1) << 18 |
                      (word & 0x3f) << 12 | (word >> 16 & 0x7ff) << 1;
    uint32_t distance = get_call_distance(relocation, true) + extend_sign(addend, 21);
    uint32_t bits = (distance >> 20 & 1) << 10 | (distance >> 19 & 1) << 27 |
                    (distance >> 18 & 1) << 29 | (distance >> 12 & 0x3f) |
                    (distance >> 1 & 0x7ff) << 16;
    return fits_in_bits(distance, 21) ? patch_instruction(relocation->location, 0x2fff043f, bits)
                                      : RELOCATION_OUT_OF_RANGE;
}

/* The eight types for MOVW and MOVT are numbered by three bits: top half, relative, and Thumb. */
static enum relocation_status write_move_immediate(const struct relocation *relocation,
                                                   uint32_t word)
{
    uint32_t kind = relocation->type - R_ARM_MOVW_ABS_NC;
    uint32_t addend = kind & 4 ? (word & 0xf) << 12 | (word >> 10 & 1) << 11 |
                                     (word >> 28 & 7) << 8 | (word >> 16 & 0xff)
                               : (word >> 16 & 0xf) << 12 | (word & 0xfff);
    uint32_t value =
        (uint32_t)(relocation->symbol - (kind & 2 ? (uintptr_t)relocation->location : 0)) +
        extend_sign(addend, 16);
    uint32_t half = kind & 1 ? value >> 16 : value & 0xffff;
    if (kind & 4)
        return patch_instruction(relocation->location, 0x70ff040f,
                                 half >> 12 | (half >> 11 & 1) << 10 | (half >> 8 & 7) << 28 |
                                     (half & 0xff) << 16);
    return patch_instruction(relocation->location, 0xf0fff, half >> 12 << 16 | (half & 0xfff));
}

static enum relocation_status apply_relocation(const struct relocation *relocation)
{
    uint32_t word = read_uint32(relocation->location);
    uintptr_t pc = (uintptr_t)relocation->location, got = relocation->context->got;
    switch (relocation->type) {
    case R_ARM_NONE:
    case R_ARM_V4BX:
        return RELOCATION_APPLIED;
    case R_ARM_ABS32:
    case R_ARM_TARGET1:
        return write_bytes(relocation->location, relocation->symbol + word, 4);
    case R_ARM_REL32:
        return write_bytes(relocation->location, relocation->symbol + word - pc, 4);
    case R_ARM_PREL31: /* only in tables for exceptions, which are never read */
        return patch_instruction(relocation->location, 0x7fffffff, relocation->symbol + word - pc);
    case R_ARM_GOT_PREL:
    case R_ARM_TARGET2:
        return write_bytes(relocation->location,
                           fill_got_slot(relocation, relocation->symbol) + word - pc, 4);
    case GOT_BREL:
        return write_bytes(relocation->location,
                           fill_got_slot(relocation, relocation->symbol) + word - got, 4);
    case GOTOFF32:
        return write_bytes(relocation->location, relocation->symbol + word - got, 4);
    case BASE_PREL:
        return write_bytes(relocation->location, got + word - pc, 4);
    case R_ARM_CALL:
    case R_ARM_JUMP24:
    case R_ARM_PLT32:
        return write_branch(relocation, word);
    case THM_CALL:
    case R_ARM_THM_JUMP24:
        return write_thumb_branch(relocation, word);
    case R_ARM_THM_JUMP19:
        return write_thumb_conditional_branch(relocation, word);
    case R_ARM_MOVW_ABS_NC ... R_ARM_THM_MOVT_PREL:
        return write_move_immediate(relocation, word);
    default:
        return RELOCATION_UNSUPPORTED;
    }
}

static const struct relocation_name rejected_types[] = {
    NAMED(R_ARM_ABS16),        NAMED(R_ARM_ABS8),        NAMED(R_ARM_SBREL32),
    NAMED(R_ARM_COPY),         NAMED(R_ARM_IRELATIVE),   NAMED(R_ARM_TLS_GD32),
    NAMED(R_ARM_TLS_LDM32),    NAMED(R_ARM_TLS_IE32),    NAMED(R_ARM_TLS_LE32),
    NAMED(R_ARM_TLS_DTPMOD32), NAMED(R_ARM_TLS_TPOFF32), {}};

const struct processor arm_processor = {R_ARM_ABS32,    R_ARM_GLOB_DAT,   R_ARM_JUMP_SLOT,
                                        R_ARM_RELATIVE, apply_relocation, rejected_types};
