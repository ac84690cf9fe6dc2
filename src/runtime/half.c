/* Converts between float and half, bit by bit. */
#include "runtime/half.h"

#include <math.h>
#include <string.h>

uint16_t half_from_double(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    unsigned sign = bits >> 48 & 0x8000;
    double magnitude = fabs(value);
    if (!(magnitude < 65520))
        return (uint16_t)(sign | (isnan(value) ? 0x7e00 : 0x7c00));
    if (magnitude < 0x1p-14)
        return (uint16_t)(sign | (unsigned)lrint(magnitude * 0x1p24));
    /* Rebias the exponent and drop 42 bits. A carry out of the fraction increments the exponent. */
    bits = (bits & INT64_MAX) - ((uint64_t)(1023 - 15) << 52);
    bits += ((uint64_t)1 << 41) - 1 + (bits >> 42 & 1);
    return (uint16_t)(sign | bits >> 42);
}

float half_to_float(uint16_t half)
{
    uint32_t magnitude_bits = half & 0x7fff;
    uint32_t bits =
        (magnitude_bits << 13) + ((uint32_t)(magnitude_bits >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
    float magnitude;
    memcpy(&magnitude, &bits, sizeof magnitude);
    if (magnitude_bits < 0x400)
        magnitude = (float)magnitude_bits * 0x1p-24F;
    return half & 0x8000 ? -magnitude : magnitude;
}
