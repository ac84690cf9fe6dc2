/* The process of one shard of the variable service. */
#pragma once

#include "os/process.h"

extern const struct entry vars_entry;
