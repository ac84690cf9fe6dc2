/* Half-precision routines that libgcc lacks, or defines with another calling convention. */
#include "runtime/builtin/helpers.h"

#include "runtime/half.h"

#include <math.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

#ifdef __arm__
#define HELPER __attribute__((pcs("aapcs"))) /* in integer registers, whatever the float ABI */
#else
#define HELPER
#endif

EXPORT HELPER uint16_t convert_float_to_half(float value) __asm__("__gnu_f2h_ieee");
EXPORT HELPER float convert_half_to_float(uint16_t half) __asm__("__gnu_h2f_ieee");

uint16_t convert_float_to_half(float value)
{
    return half_from_double(value);
}

float convert_half_to_float(uint16_t half)
{
    return half_to_float(half);
}

#if defined(__x86_64__) || defined(__riscv)
/*
 * Old releases of LLVM expect a half in an integer register, and new ones in a floating-point
 * register. Returning this structure sets both. RISC-V requires the latter's upper bits to be ones.
 */
struct half_registers {
    uint64_t integer;
    double floating;
};
EXPORT struct half_registers convert_double_to_half(double value) __asm__("__truncdfhf2");

struct half_registers convert_double_to_half(double value)
{
    struct half_registers result = {.integer = half_from_double(value)};
    memcpy(&result.floating, &(uint64_t){result.integer | UINT64_MAX << 16},
           sizeof result.floating);
    return result;
}

static struct half_registers convert_float_to_half_registers(float value)
{
    return convert_double_to_half(value);
}

static float convert_half_register_to_float(double bits)
{
    uint16_t half;
    memcpy(&half, &bits, sizeof half);
    return half_to_float(half);
}

#define PROCESSOR_HELPERS                                                                          \
    {"__truncdfhf2", convert_double_to_half}, {"__truncsfhf2", convert_float_to_half_registers},   \
        {"__extendhfsf2", convert_half_register_to_float},
#elif defined(__arm__)
HELPER static uint16_t convert_double_to_half(double value)
{
    return half_from_double(value);
}

/* TVM's objects call these by their generic names, with floats in floating-point registers. */
// clang-format off
#define GENERIC(X) \
    X(divsi3, int32_t, (int32_t a, int32_t b), a / b) \
    X(udivsi3, uint32_t, (uint32_t a, uint32_t b), a / b) \
    X(muldi3, uint64_t, (uint64_t a, uint64_t b), a * b) \
    X(ashldi3, uint64_t, (uint64_t a, int b), a << b) \
    X(ashrdi3, int64_t, (int64_t a, int b), a >> b) \
    X(lshrdi3, uint64_t, (uint64_t a, int b), a >> b) \
    X(fixsfdi, int64_t, (float a), a) X(fixunssfdi, uint64_t, (float a), a) \
    X(fixdfdi, int64_t, (double a), a) X(fixunsdfdi, uint64_t, (double a), a) \
    X(floatdisf, float, (int64_t a), a) X(floatundisf, float, (uint64_t a), a) \
    X(floatdidf, double, (int64_t a), a) X(floatundidf, double, (uint64_t a), a)
#define DEFINE(name, type, parameters, value) static type name parameters { return (type)(value); }
#define LIST(name, type, parameters, value) {"__" #name, name},
GENERIC(DEFINE)

#define PROCESSOR_HELPERS GENERIC(LIST) \
    {"__truncdfhf2", convert_double_to_half}, {"__aeabi_d2h", convert_double_to_half}, \
    {"__aeabi_f2h", convert_float_to_half}, {"__aeabi_h2f", convert_half_to_float},
// clang-format on
#else
#define PROCESSOR_HELPERS
#endif

// clang-format off
const struct named_address compiler_helpers[] = {
    {"__gnu_f2h_ieee", convert_float_to_half},
    {"__gnu_h2f_ieee", convert_half_to_float},
    PROCESSOR_HELPERS
    {"erf", erf}, /* keeps libm among the program's dependencies */
    {},
};
// clang-format on
