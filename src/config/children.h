/* Adds the specs of a plan's children. */
#pragma once

#include "config/plan_builder.h"

int add_section(struct plan_builder *builder, const struct section *section);
/* Adds run's program, once for each rank. */
void add_commands(struct plan_builder *builder);
/* The parser refuses a repeated section name, but does not know the sections that flags imply. */
int check_distinct_children(const struct plan_builder *builder);
