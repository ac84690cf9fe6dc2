/* Enumerates register tiles, and anneals the outer levels of the best ones. */
#include "base/util.h"
#include "tuning/tiling.h"

#include <math.h>

enum {
    ANNEALING_STEP_COUNT = 500,
    MAX_REGISTER_TILE_COUNT = 200000, /* bounds the time for a nest with many axes */
};
static constexpr double INITIAL_TEMPERATURE = 0.05; /* as a relative increase in cycles */

struct ranking {
    const struct tiling_nest *nest;
    const struct tiling_processor *processor;
    struct ranked_tiling *entries;
    size_t count, capacity, visit_count;
    uint64_t random_state;
};

static int64_t get_random_below(struct ranking *ranking, int64_t limit)
{
    ranking->random_state = ranking->random_state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(ranking->random_state >> 33) % limit;
}

static bool have_same_register_tile(const struct tiling_estimate *a,
                                    const struct tiling_estimate *b)
{
    return memcmp(a->register_tile, b->register_tile, sizeof a->register_tile) == 0;
}

static int64_t find_largest_divisor(int64_t value, int64_t limit)
{
    int64_t divisor = MIN(value, limit);
    while (value % divisor != 0)
        divisor--;
    return divisor;
}

/* Keeps the `capacity` register tiles with the fewest arithmetic cycles, in no order. */
static void offer_tiling(struct ranking *ranking, const struct tiling *tiling)
{
    struct ranked_tiling entry = {
        *tiling, estimate_register_tile(ranking->nest, ranking->processor, tiling)};
    ranking->visit_count++;
    struct ranked_tiling *replaced = nullptr;
    for (size_t i = 0; i < ranking->count; i++) {
        struct ranked_tiling *other = &ranking->entries[i];
        if (have_same_register_tile(&other->estimate, &entry.estimate)) {
            if (entry.estimate.arithmetic_cycles < other->estimate.arithmetic_cycles)
                *other = entry;
            return;
        }
        if (!replaced || other->estimate.arithmetic_cycles > replaced->estimate.arithmetic_cycles)
            replaced = other;
    }
    if (ranking->count < ranking->capacity)
        ranking->entries[ranking->count++] = entry;
    else if (replaced && entry.estimate.arithmetic_cycles < replaced->estimate.arithmetic_cycles)
        *replaced = entry;
}

/* Chooses the register tile of `axis` and of the axes before it, with at most `limit` elements. */
static void enumerate_register_tiles(struct ranking *ranking, struct tiling *tiling, int axis,
                                     int64_t limit, bool is_innermost)
{
    const struct tiling_nest *nest = ranking->nest;
    while (axis >= 0 && nest->is_reduction[axis])
        axis--;
    if (axis < 0) {
        offer_tiling(ranking, tiling);
        return;
    }
    int64_t extent = nest->extents[axis];
    for (int64_t size = MIN(extent, limit); size > 0; size--) {
        if (extent % size != 0 || ranking->visit_count >= MAX_REGISTER_TILE_COUNT)
            continue;
        /* The innermost axis may be several vectors, such as 3 of 16 lanes. */
        int64_t largest = find_largest_divisor(size, nest->max_inner_factor);
        for (int64_t inner = largest; inner >= (is_innermost ? 1 : largest); inner--) {
            if (size % inner != 0)
                continue;
            tiling->factors[LEVEL_SPATIAL_1][axis] = extent / size;
            tiling->factors[LEVEL_SPATIAL_2][axis] = size / inner;
            tiling->factors[LEVEL_SPATIAL_3][axis] = inner;
            enumerate_register_tiles(ranking, tiling, axis - 1, limit / size, false);
        }
    }
}

/* Moves a divisor between two levels of one axis. Returns false if the draw changes nothing. */
static bool move_factor(struct ranking *ranking, struct tiling *tiling)
{
    static const int spatial[] = {LEVEL_SPATIAL_0, LEVEL_SPATIAL_1, LEVEL_SPATIAL_2};
    static const int reduction[] = {LEVEL_REDUCTION_0, LEVEL_REDUCTION_1};
    int64_t axis = get_random_below(ranking, ranking->nest->axis_count);
    bool is_reduction = ranking->nest->is_reduction[axis];
    const int *levels = is_reduction ? reduction : spatial;
    int64_t level_count = is_reduction ? COUNT(reduction) : COUNT(spatial);
    int64_t index = get_random_below(ranking, level_count);
    int source = levels[index];
    int target = levels[(index + 1 + get_random_below(ranking, level_count - 1)) % level_count];
    int64_t limit = (int64_t)2 << get_random_below(ranking, 7);
    if (target == LEVEL_REDUCTION_1)
        limit = MIN(limit, ranking->nest->max_inner_factor / tiling->factors[target][axis]);
    int64_t divisor = find_largest_divisor(tiling->factors[source][axis], limit);
    tiling->factors[source][axis] /= divisor;
    tiling->factors[target][axis] *= divisor;
    return divisor > 1;
}

static void anneal_outer_levels(struct ranking *ranking, struct ranked_tiling *best)
{
    best->estimate = estimate_tiling(ranking->nest, ranking->processor, &best->tiling);
    struct ranked_tiling current = *best;
    for (int step = ANNEALING_STEP_COUNT; step > 0; step--) {
        struct ranked_tiling next = current;
        for (int attempt = 0; attempt < 16 && !move_factor(ranking, &next.tiling);)
            attempt++;
        next.estimate = estimate_tiling(ranking->nest, ranking->processor, &next.tiling);
        double temperature = INITIAL_TEMPERATURE * step / (double)ANNEALING_STEP_COUNT;
        double tolerance = -temperature * log((double)(1 + get_random_below(ranking, 1024)) / 1024);
        if (!have_same_register_tile(&next.estimate, &best->estimate) ||
            next.estimate.cycles > current.estimate.cycles * (1 + tolerance))
            continue;
        current = next;
        if (current.estimate.cycles < best->estimate.cycles)
            *best = current;
    }
}

static int compare_cycles(const void *first, const void *second)
{
    const struct ranked_tiling *a = first, *b = second;
    return (a->estimate.cycles > b->estimate.cycles) - (a->estimate.cycles < b->estimate.cycles);
}

size_t rank_tilings(const struct tiling_nest *nest, const struct tiling_processor *processor,
                    uint64_t seed, struct ranked_tiling *ranked, size_t capacity)
{
    struct ranking ranking = {nest, processor, ranked, .capacity = capacity, .random_state = seed};
    struct tiling tiling;
    for (int level = 0; level < TILING_LEVEL_COUNT; level++)
        for (int axis = 0; axis < TILING_MAX_AXES; axis++)
            tiling.factors[level][axis] = 1;
    for (int axis = 0; axis < nest->axis_count; axis++)
        if (nest->is_reduction[axis])
            tiling.factors[LEVEL_REDUCTION_0][axis] = nest->extents[axis];
    int64_t register_lanes = MAX(processor->vector_bytes / nest->accesses[0].element_bytes, 1);
    enumerate_register_tiles(&ranking, &tiling, (int)nest->axis_count - 1,
                             processor->register_count * register_lanes, true);
    for (size_t i = 0; i < ranking.count; i++)
        anneal_outer_levels(&ranking, &ranked[i]);
    qsort(ranked, ranking.count, sizeof *ranked, compare_cycles);
    return ranking.count;
}
