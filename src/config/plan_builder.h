/* The state that the steps of plan_make() share. */
#pragma once

#include "config/file.h"
#include "config/plan_types.h"

#include <utlist.h>

/* What the sections that have been added so far do with one setting. */
struct setting_usage {
    bool applies_to_section, applies_to_child; /* these differ for a section with slots = 0 */
    const char *ignore_reason;
};

struct plan_builder {
    const struct plan_request *request;
    struct config_file *file;
    struct plan *plan;
    struct setting_usage usage[SETTINGS_MAX];
    int shared_port_count; /* listeners so far that take their port range from [stack] or a flag */
};

static inline struct section *find_section(const struct plan_builder *builder, enum role_id role)
{
    struct section *section;
    LL_SEARCH_SCALAR(builder->file->sections, section, role, role);
    return section;
}

static inline long long count_children(const struct section *section,
                                       const struct settings *settings)
{
    return section->role == ROLE_SERVER ? settings->slots
           : section->role == ROLE_VARS ? settings->shards
                                        : 1;
}
