/* Adds the sections that a command or its flags imply. */
#pragma once

#include "config/plan_builder.h"

/* Adds a section that the command or a flag requires, unless the file has one. */
void require_section(struct plan_builder *builder, enum role_id role);
/* For `up` and `run`. It also decides whether the plan uses the inherited tracker. */
void add_implied_sections(struct plan_builder *builder);
