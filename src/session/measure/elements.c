/* Element conversions, including the floating-point formats that C lacks. */
#include "session/measure/elements.h"

#include <math.h>

/* Older releases of dlpack.h lack these codes. */
enum { CODE_BOOL = 6, CODE_FIRST_FLOAT8 = 7 };

struct narrow_format {
    int mantissa_bits, bias;
    uint32_t first_nonfinite; /* as a magnitude; 0 if negative zero is the only NaN */
};

static const struct narrow_format *find_narrow_format(DLDataType type)
{
    static const struct narrow_format float16 = {10, 15, 0x7c00}, bfloat16 = {7, 127, 0x7f80};
    static const struct narrow_format float8[] = {
        {4, 3, 0x70},  /* e3m4 */
        {3, 7, 0x78},  /* e4m3 */
        {3, 11},       /* e4m3b11fnuz */
        {3, 7, 0x7f},  /* e4m3fn */
        {3, 8},        /* e4m3fnuz */
        {2, 15, 0x7c}, /* e5m2 */
        {2, 16},       /* e5m2fnuz */
    };
    size_t index = (size_t)type.code - CODE_FIRST_FLOAT8;
    if (type.bits == 16)
        return type.code == kDLFloat ? &float16 : type.code == kDLBfloat ? &bfloat16 : nullptr;
    return type.bits == 8 && index < COUNT(float8) ? &float8[index] : nullptr;
}

bool is_integer_type(DLDataType type)
{
    return type.code == kDLInt || type.code == kDLUInt || type.code == CODE_BOOL;
}

DLDataType get_element_type(DLDataType dtype)
{
    bool is_native =
        (is_integer_type(dtype) && dtype.bits >= 8) || (dtype.code == kDLFloat && dtype.bits >= 32);
    bool is_supported =
        find_narrow_format(dtype) || (is_native && dtype.bits <= 64 && powerof2(dtype.bits));
    return is_supported && dtype.lanes == 1 ? dtype : (DLDataType){kDLUInt, 8, 1};
}

static double decode_narrow(struct narrow_format format, uint32_t sign, double scale, uint32_t bits)
{
    uint32_t magnitude = bits & (sign - 1), shifted = magnitude << (23 - format.mantissa_bits);
    float unscaled;
    memcpy(&unscaled, &shifted, sizeof unscaled);
    if (format.first_nonfinite ? magnitude >= format.first_nonfinite : bits == sign)
        return NAN;
    return unscaled * (bits & sign ? -scale : scale);
}

static uint32_t encode_narrow(struct narrow_format format, uint32_t sign, float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    int32_t magnitude = (int32_t)((bits & INT32_MAX) >> (23 - format.mantissa_bits)) -
                        ((127 - format.bias) << format.mantissa_bits);
    return magnitude < 1 << format.mantissa_bits ? 0 : (uint32_t)magnitude | (bits >> 31) * sign;
}

#define LOAD(element_type, convert)                                                                \
    for (size_t i = 0; i < count; i++)                                                             \
    values[i] = convert(((const element_type *)elements)[i])

#define LOAD_INTEGER(bits)                                                                         \
    if (type.code == kDLInt)                                                                       \
        LOAD(int##bits##_t, (double));                                                             \
    else                                                                                           \
        LOAD(uint##bits##_t, (double))

static void load_narrow(struct narrow_format format, int bits, const void *elements, size_t count,
                        double *values)
{
    double scale = ldexp(1, 127 - format.bias);
    for (size_t i = 0; i < count; i++)
        values[i] = decode_narrow(format, 1U << (bits - 1), scale,
                                  bits == 8 ? ((const uint8_t *)elements)[i]
                                            : ((const uint16_t *)elements)[i]);
}

void load_elements(DLDataType type, const void *elements, size_t count, double *values)
{
    const struct narrow_format *format = find_narrow_format(type);
    if (format) {
        load_narrow(*format, type.bits, elements, count, values);
    } else if (type.code == kDLFloat && type.bits == 32) {
        LOAD(float, (double));
    } else if (type.code == kDLFloat) {
        memcpy(values, elements, count * sizeof *values);
    } else if (type.bits == 8) {
        LOAD_INTEGER(8);
    } else if (type.bits == 16) {
        LOAD_INTEGER(16);
    } else if (type.bits == 32) {
        LOAD_INTEGER(32);
    } else {
        LOAD_INTEGER(64);
    }
}

#define STORE(element_type, expression)                                                            \
    for (size_t i = 0; i < count; i++)                                                             \
    ((element_type *)elements)[i] = (element_type)(expression)

void store_elements(DLDataType type, const double *values, size_t count, void *elements)
{
    const struct narrow_format *found = find_narrow_format(type);
    struct narrow_format format = found ? *found : (struct narrow_format){};
    if (found && type.bits == 8)
        STORE(uint8_t, encode_narrow(format, 0x80, (float)values[i]));
    else if (found)
        STORE(uint16_t, encode_narrow(format, 0x8000, (float)values[i]));
    else if (type.code == kDLFloat && type.bits == 32)
        STORE(float, values[i]);
    else if (type.code == kDLFloat)
        memcpy(elements, values, count * sizeof *values);
    else if (type.bits == 8)
        STORE(uint8_t, (int64_t)values[i]);
    else if (type.bits == 16)
        STORE(uint16_t, (int64_t)values[i]);
    else if (type.bits == 32)
        STORE(uint32_t, (int64_t)values[i]);
    else
        STORE(uint64_t, (int64_t)values[i]);
}
