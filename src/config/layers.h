/* Computes the settings of one section. */
#pragma once

#include "config/plan_builder.h"

struct raw_settings merge_layers(const struct plan_builder *builder, const struct section *section);
