/* Slots that draw on the same CPUs form a pool, and each gets an equal share of it. */
#include "config/cpu_allocation.h"

#include "base/error.h"
#include "config/board.h"
#include "os/cpus.h"

#include <utlist.h>

struct position {
    int index, count;
};

typedef bool pool_predicate(const struct child_spec *, const struct child_spec *);

static bool is_same_section(const struct child_spec *a, const struct child_spec *b)
{
    return string_equal(a->group, b->group);
}

static bool is_same_machine(const struct child_spec *a, const struct child_spec *b)
{
    return has_board(&a->settings) ? is_same_board(&a->settings, &b->settings)
                                   : !has_board(&b->settings);
}

static bool is_same_pool(const struct child_spec *a, const struct child_spec *b)
{
    return a->cpu_source == b->cpu_source && is_same_machine(a, b) &&
           (a->cpu_source != CPUS_FROM_SECTION || is_same_section(a, b));
}

static struct position find_position(const struct child_spec *specs, const struct child_spec *spec,
                                     pool_predicate *is_member)
{
    struct position position = {};
    const struct child_spec *other;
    DL_FOREACH (specs, other) {
        if (other == spec)
            position.index = position.count;
        position.count += is_server_role(other->role) && is_member(spec, other);
    }
    return position;
}

static bool has_explicit_cpus(const struct child_spec *spec)
{
    return spec->cpu_source == CPUS_FROM_STACK || spec->cpu_source == CPUS_FROM_SECTION;
}

/* Takes ownership of the list. */
static void set_cpus(struct child_spec *spec, char *list)
{
    settings_replace(&spec->settings, "cpus", list);
    free(list);
}

/* A list that sections inherit is divided among all their slots if it is long enough. */
static int allocate_explicit_share(const struct child_spec *specs, struct child_spec *spec)
{
    struct cpus pool, share = {};
    if (cpus_parse(spec->settings.cpus, &pool) < 0)
        return -1;
    struct position position = find_position(specs, spec, is_same_pool);
    if (position.count > cpus_count(&pool))
        position = find_position(specs, spec, is_same_section);
    int share_size = cpus_count(&pool) / MAX(position.count, 1);
    if (share_size == 0)
        return fail("%s: %d slots cannot share %d CPUs", spec->group, position.count,
                    cpus_count(&pool));
    for (int cpu = 0, rank = 0; cpu < CPUS_MAX; cpu++)
        if (cpus_contain(&pool, cpu) && rank++ / share_size == position.index)
            cpus_add(&share, cpu);
    set_cpus(spec, cpus_format(&share));
    return 0;
}

/* The CPUs that `cpus` settings assign on the machine of `spec`. */
static struct cpus get_reserved_cpus(const struct child_spec *specs, const struct child_spec *spec)
{
    struct cpus reserved = {}, share;
    const struct child_spec *other;
    DL_FOREACH (specs, other)
        if (has_explicit_cpus(other) && is_same_machine(spec, other) &&
            cpus_parse(other->settings.cpus, &share) == 0)
            for (size_t i = 0; i < COUNT(share.bits); i++)
                reserved.bits[i] |= share.bits[i];
    return reserved;
}

static void allocate_default_share(const struct child_spec *specs, struct child_spec *spec,
                                   const struct cpu_order *order, const struct cpus *reserved)
{
    struct position position = find_position(specs, spec, is_same_pool);
    bool is_alone = position.count == 1 && cpus_count(reserved) == 0;
    if (has_board(&spec->settings)) { /* only the agent knows the board's CPUs */
        if (!is_alone)
            set_cpus(spec, cpus_format_share(position.index, position.count, reserved));
        return;
    }
    struct cpus share;
    bool is_divided =
        !is_alone && cpus_get_share(order, reserved, position.index, position.count, &share);
    if (!is_alone && !is_divided) {
        position = find_position(specs, spec, is_same_section);
        is_divided = position.count > 1 && cpus_get_share(order, &(struct cpus){}, position.index,
                                                          position.count, &share);
    }
    spec->has_exclusive_cpus = is_alone || is_divided;
    if (!is_divided)
        share = get_allowed_cpus();
    if (is_divided || is_affinity_restricted())
        set_cpus(spec, cpus_format(&share));
}

int allocate_cpus(struct child_spec *specs)
{
    struct child_spec *spec;
    size_t server_count = 0;
    DL_FOREACH (specs, spec) {
        server_count += is_server_role(spec->role);
        spec->has_exclusive_cpus = is_server_role(spec->role) && spec->cpu_source != CPUS_SHARED;
        if (has_explicit_cpus(spec) && allocate_explicit_share(specs, spec) < 0)
            return -1;
    }
    /* Reading the topology takes two files for each CPU, which a single server need not wait for.
     */
    AUTO_FREE struct cpu_order *order = server_count > 1 ? cpus_read_order() : nullptr;
    struct cpus reserved = {};
    DL_FOREACH (specs, spec) {
        if (spec->cpu_source == CPUS_SHARED) {
            struct cpus allowed = get_allowed_cpus();
            bool is_narrowed = !has_board(&spec->settings) && is_affinity_restricted();
            set_cpus(spec, is_narrowed ? cpus_format(&allowed) : nullptr);
        } else if (is_server_role(spec->role) && spec->cpu_source == CPUS_BY_DEFAULT) {
            if (spec == specs || !is_same_section(spec, spec->prev))
                reserved = get_reserved_cpus(specs, spec);
            allocate_default_share(specs, spec, order, &reserved);
        }
    }
    return 0;
}

bool specs_contend_for_cpus(const struct child_spec *a, const struct child_spec *b)
{
    if (!a->has_exclusive_cpus || !b->has_exclusive_cpus || !is_same_machine(a, b))
        return false;
    const char *list_a = a->settings.cpus, *list_b = b->settings.cpus;
    if (!list_a || !list_b)
        return true;
    struct cpus cpus_a, cpus_b;
    if (cpus_parse(list_a, &cpus_a) == 0 && cpus_parse(list_b, &cpus_b) == 0)
        return cpus_overlap(&cpus_a, &cpus_b);
    /* A board's default shares are known to be disjoint only if they are of the same division. */
    const char *division_a = strchr(list_a, '/'), *division_b = strchr(list_b, '/');
    return !division_a || !division_b || !string_equal(division_a, division_b) ||
           string_equal(list_a, list_b);
}
