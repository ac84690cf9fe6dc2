/* IEEE half precision, which not every compiler and processor has. */
#pragma once

#include <stdint.h>

/* Rounds to nearest, ties to even. */
uint16_t half_from_double(double value);
float half_to_float(uint16_t half);
