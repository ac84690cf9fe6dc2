/* Refuses the settings that no child of a plan would apply. */
#pragma once

#include "config/plan_builder.h"

/*
 * Removes from `raw` what the section's children would ignore. That is an error if the section
 * itself sets it. An inherited setting is checked later, since another section may apply it.
 */
int remove_ignored_settings(struct plan_builder *builder, const struct section *section,
                            struct raw_settings *raw);
/* Checks that each flag, and each setting of [stack], applies to some child. */
int check_inherited_settings(const struct plan_builder *builder);
