/* The plan for one child. */
#pragma once

#include "config/raw_settings.h"
#include "config/roles.h"

/* Where a server's `cpus` setting comes from. */
enum cpu_source { CPUS_BY_DEFAULT, CPUS_SHARED, CPUS_FROM_STACK, CPUS_FROM_SECTION };

struct child_spec {
    char *name, *group; /* the slots or shards of a section share a group */
    enum role_id role;
    struct settings settings;
    bool joins_own_tracker; /* the tracker that this stack starts */
    enum cpu_source cpu_source;
    bool has_exclusive_cpus; /* false if they are shared on request, or for lack of CPUs */
    int rank;                /* among the copies of run's command */
    struct child_spec *prev, *next;
};

void spec_free(struct child_spec *spec);
bool spec_equal(const struct child_spec *a, const struct child_spec *b);
const struct child_spec *spec_find(const struct child_spec *list, const char *name);

bool spec_listens(const struct child_spec *spec);
const char *spec_get_host(const struct child_spec *spec);
/* Whether its range has exactly one port. */
bool spec_has_fixed_port(const struct child_spec *spec);
/* Whether the two would conflict if they had the same port. */
bool specs_share_ports(const struct child_spec *a, const struct child_spec *b);
