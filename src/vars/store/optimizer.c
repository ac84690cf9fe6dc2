/* Instantiates the update rules for each element type. */
#include "vars/store/optimizer.h"

#include "vars/protocol/hash.h"

#include <tgmath.h>

#define REAL float
#define TYPED(name) float_##name
#include "vars/store/optimizer_template.h"

#define REAL double
#define TYPED(name) double_##name
#include "vars/store/optimizer_template.h"
