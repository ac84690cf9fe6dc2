/* An analytical model of a tiled loop nest, as TVM and LLVM compile it for a CPU. */
#include "base/util.h"
#include "tuning/tiling.h"

#include <math.h>

enum {
    LINE_BYTES = 64,
    PAGE_BYTES = 4096,
    MAX_VECTOR_LANES = 64, /* MetaSchedule's max_vectorize_extent */
    JOBS_PER_CORE = 16,    /* MetaSchedule's max_jobs_per_core */
};

/* A typical out-of-order core. Only the ratios matter, and measurement corrects the rest. */
static constexpr double ARITHMETIC_PER_CYCLE = 2;
static constexpr double LOADS_PER_CYCLE = 2;
static constexpr double ISSUE_WIDTH = 3.25; /* of 4, since another thread may share the core */
static constexpr double ARITHMETIC_LATENCY = 4;
static constexpr double LOAD_OVERHEAD = 0.15;
/* Once LLVM runs out of registers, it spills far more than the excess. */
static constexpr double SPILL_SLOWDOWN = 1.3;
static constexpr double SPILL_CYCLES = 2;
/* LLVM unrolls a short loop, and then keeps operands in the accumulators' registers. */
static constexpr double SHORT_LOOP_OVERHEAD = 0.5;
static constexpr double LOOP_ENTRY_CYCLES = 10;
static constexpr double EPILOGUE_ENTRY_CYCLES = 20;
/* Prefetchers hide latency only within a run of consecutive lines. */
static constexpr double L1_LINE_CYCLES = 2;
static constexpr double L1_RUN_CYCLES = 2;
static constexpr double L2_LINE_CYCLES = 8;
static constexpr double L2_RUN_CYCLES = 16;
/* To the first cache's size. As many aliased rows as it has ways were measured to cost little. */
static constexpr double MIN_CONFLICT_RATIO = 1.25;
/* The share of the shorter of arithmetic and memory traffic that the longer does not overlap. */
static constexpr double SERIAL_FRACTION = 0.5;

static int64_t multiply_level(const struct tiling_nest *nest, const int64_t *factors)
{
    int64_t product = 1;
    for (int axis = 0; axis < nest->axis_count; axis++)
        product *= factors[axis];
    return product;
}

static double count_iterations(const struct tiling_nest *nest)
{
    double count = 1;
    for (int axis = 0; axis < nest->axis_count; axis++)
        count *= (double)nest->extents[axis];
    return count;
}

/* Footprints */

struct footprint {
    double element_count, line_count;
    double run_count;      /* of runs of consecutive lines */
    double occupied_bytes; /* of a set-associative cache; large strides use few of its sets */
};

static struct footprint get_contiguous_footprint(double element_count, int64_t element_bytes)
{
    double line_count = ceil(element_count * (double)element_bytes / (double)LINE_BYTES);
    return (struct footprint){element_count, line_count, 1, line_count * (double)LINE_BYTES};
}

struct dimension {
    int64_t stride, count;
};

/* Sorts by stride, and merges axes that overlap or abut, such as a convolution's row and window. */
static int list_dimensions(const struct tiling_nest *nest, const struct tiling_access *access,
                           const int64_t *tile, struct dimension *dimensions)
{
    int count = 0;
    for (int axis = 0; axis < nest->axis_count; axis++) {
        if (access->strides[axis] == 0 || tile[axis] <= access->periods[axis])
            continue;
        int index = count++;
        for (; index > 0 && dimensions[index - 1].stride > access->strides[axis]; index--)
            dimensions[index] = dimensions[index - 1];
        int64_t period = access->periods[axis];
        dimensions[index].stride = access->strides[axis];
        dimensions[index].count = period == 1 ? tile[axis] : howmany(tile[axis], period);
    }
    int merged_count = MIN(count, 1);
    for (int i = 1; i < count; i++) {
        struct dimension *last = &dimensions[merged_count - 1], next = dimensions[i];
        if (next.stride <= last->stride * last->count && next.stride % last->stride == 0)
            last->count += (next.count - 1) * (next.stride / last->stride);
        else
            dimensions[merged_count++] = next;
    }
    return merged_count;
}

static struct footprint get_footprint(const struct tiling_nest *nest,
                                      const struct tiling_access *access, const int64_t *tile,
                                      bool is_contiguous)
{
    struct dimension dimensions[TILING_MAX_AXES];
    int count = list_dimensions(nest, access, tile, dimensions);
    double element_count = 1, run_count = 1;
    int64_t run_bytes = access->element_bytes, stride_bits = PAGE_BYTES;
    for (int i = 0; i < count; i++) {
        int64_t stride_bytes = dimensions[i].stride * access->element_bytes;
        element_count *= (double)dimensions[i].count;
        if (run_count == 1 && stride_bytes < run_bytes + LINE_BYTES) {
            run_bytes += (dimensions[i].count - 1) * stride_bytes;
        } else {
            run_count *= (double)dimensions[i].count;
            stride_bits |= stride_bytes;
        }
    }
    if (is_contiguous)
        return get_contiguous_footprint(element_count, access->element_bytes);
    int64_t lines_per_run = howmany(run_bytes, LINE_BYTES), alignment = stride_bits & -stride_bits;
    int64_t occupied_per_run = MAX(lines_per_run * LINE_BYTES, run_count > 1 ? alignment : 0);
    return (struct footprint){element_count, run_count * (double)lines_per_run, run_count,
                              run_count * (double)occupied_per_run};
}

/* Compact copies */

static int find_innermost_spatial_axis(const struct tiling_nest *nest)
{
    int axis = (int)nest->axis_count - 1;
    while (axis > 0 && nest->is_reduction[axis])
        axis--;
    return axis;
}

static void get_copied_tile(const struct tiling_nest *nest, const struct tiling *tiling,
                            int64_t *tile)
{
    for (int axis = 0; axis < nest->axis_count; axis++)
        tile[axis] = nest->extents[axis] / tiling->factors[LEVEL_SPATIAL_0][axis];
}

/* Returns the access to the compact buffer, which keeps the order of the other dimensions. */
static struct tiling_access get_compact_access(const struct tiling_nest *nest,
                                               const struct tiling *tiling)
{
    const struct tiling_access *source = &nest->accesses[nest->copied_access];
    struct tiling_access compact = *source;
    int64_t tile[TILING_MAX_AXES];
    get_copied_tile(nest, tiling, tile);
    int innermost = find_innermost_spatial_axis(nest);
    for (int axis = 0; axis < nest->axis_count; axis++) {
        compact.strides[axis] = source->strides[axis] == 0 ? 0 : tile[innermost];
        for (int other = 0; other < nest->axis_count; other++)
            if (other != innermost && source->strides[other] != 0 &&
                source->strides[other] < source->strides[axis])
                compact.strides[axis] *= tile[other];
    }
    compact.strides[innermost] = 1;
    return compact;
}

/* Moving a buffer to or from one that has another last axis takes one element at a time. */
static double estimate_transposition(const struct tiling_nest *nest,
                                     const struct tiling_access *access, struct footprint footprint)
{
    bool is_transposed = access->strides[find_innermost_spatial_axis(nest)] != 1;
    return is_transposed ? 2 * footprint.element_count : 0;
}

static double estimate_copy(const struct tiling_nest *nest, const struct tiling *tiling)
{
    const struct tiling_access *access = &nest->accesses[nest->copied_access];
    int64_t tile[TILING_MAX_AXES];
    get_copied_tile(nest, tiling, tile);
    struct footprint source = get_footprint(nest, access, tile, false);
    double cycles = source.line_count * (L1_LINE_CYCLES + L2_LINE_CYCLES) +
                    source.run_count * L2_RUN_CYCLES + EPILOGUE_ENTRY_CYCLES;
    cycles += estimate_transposition(nest, access, source);
    return cycles * (double)multiply_level(nest, tiling->factors[LEVEL_SPATIAL_0]);
}

/* Returns `nest`, or else `storage` with the accesses that the arithmetic makes after the copy. */
static const struct tiling_nest *
apply_copy(const struct tiling_nest *nest, const struct tiling *tiling, struct tiling_nest *storage)
{
    if (nest->copied_access == 0)
        return nest;
    *storage = *nest;
    storage->accesses[nest->copied_access] = get_compact_access(nest, tiling);
    storage->copied_access = 0;
    return storage;
}

/* The register tile */

struct vector_loop {
    int64_t lane_count;
    int first_axis; /* the spatial axes from this one on are fused into the loop */
};

/* TVM fuses one more loop into the vector if each access stays contiguous or ignores that loop. */
static bool can_fuse_axis(const struct tiling_nest *nest, const int64_t *inner, int axis)
{
    for (int i = 0; i < nest->access_count; i++) {
        const int64_t *strides = nest->accesses[i].strides;
        int64_t expected_stride = 1;
        for (int later = (int)nest->axis_count - 1; later > axis; later--)
            if (!nest->is_reduction[later] && strides[later] != 0)
                expected_stride = strides[later] * inner[later];
        if (strides[axis] != 0 && strides[axis] != expected_stride)
            return false;
    }
    return true;
}

static struct vector_loop find_vector_loop(const struct tiling_nest *nest, const int64_t *inner)
{
    struct vector_loop loop = {1, (int)nest->axis_count};
    for (int axis = loop.first_axis - 1; axis >= 0; axis--) {
        if (nest->is_reduction[axis])
            continue;
        bool is_innermost = loop.first_axis == nest->axis_count;
        if (loop.lane_count * inner[axis] > MAX_VECTOR_LANES ||
            (!is_innermost && !can_fuse_axis(nest, inner, axis)))
            break;
        loop = (struct vector_loop){loop.lane_count * inner[axis], axis};
    }
    return loop;
}

enum load_kind { LOAD_BROADCAST, LOAD_CONTIGUOUS, LOAD_GATHER };

static enum load_kind classify_load(const struct tiling_nest *nest,
                                    const struct tiling_access *access, const int64_t *inner,
                                    struct vector_loop loop)
{
    bool is_constant = true, is_contiguous = true;
    int64_t expected_stride = 1;
    for (int axis = (int)nest->axis_count - 1; axis >= loop.first_axis; axis--) {
        if (inner[axis] == 1)
            continue;
        bool is_used = access->strides[axis] != 0 && access->periods[axis] % inner[axis] != 0;
        is_constant &= !is_used;
        is_contiguous &= is_used && access->periods[axis] == 1 &&
                         (access->is_packed || access->strides[axis] == expected_stride);
        expected_stride *= inner[axis];
    }
    if (is_constant)
        return LOAD_BROADCAST;
    return is_contiguous ? LOAD_CONTIGUOUS : LOAD_GATHER;
}

/* Returns the axis of the register tile's outermost unrolled loop, or -1 if it is one statement. */
static int find_outermost_unrolled_axis(const struct tiling_nest *nest, const int64_t *inner,
                                        struct vector_loop loop, const int64_t *register_tile)
{
    for (int axis = 0; axis < nest->axis_count; axis++)
        if (register_tile[axis] > inner[axis])
            return axis;
    for (int axis = 0; axis < loop.first_axis; axis++)
        if (inner[axis] > 1)
            return axis;
    return -1;
}

/* The cycles of one update of the whole register tile. */
static double estimate_step(const struct tiling_nest *nest,
                            const struct tiling_processor *processor, const int64_t *inner,
                            struct vector_loop loop, const struct tiling_estimate *estimate)
{
    double lane_count = (double)loop.lane_count;
    double accumulator_count = (double)estimate->accumulator_count;
    double registers_per_vector = accumulator_count / (double)estimate->statement_count;
    double load_count = 0, kept_register_count = 0;
    int outer_axis = find_outermost_unrolled_axis(nest, inner, loop, estimate->register_tile);
    for (int i = 1; i < nest->access_count; i++) {
        const struct tiling_access *access = &nest->accesses[i];
        double elements = get_footprint(nest, access, estimate->register_tile, true).element_count;
        enum load_kind kind = classify_load(nest, access, inner, loop);
        double registers =
            kind == LOAD_BROADCAST ? elements : ceil(elements / lane_count) * registers_per_vector;
        if (kind == LOAD_GATHER)
            load_count += 2 * registers / registers_per_vector * lane_count; /* load and insert */
        else /* a partial vector is assembled from pieces */
            load_count += registers * (kind == LOAD_BROADCAST || powerof2(loop.lane_count) ? 1 : 4);
        if (outer_axis >= 0 && access->strides[outer_axis] == 0) /* each iteration reuses it */
            kept_register_count += registers;
    }
    double operation_count = accumulator_count * (processor->has_fma ? 1 : 2);
    double register_count = accumulator_count + kept_register_count + (processor->has_fma ? 1 : 2);
    double spill_count = fmax(register_count - (double)processor->register_count, 0);
    double cycles = fmax(operation_count / ARITHMETIC_PER_CYCLE, load_count / LOADS_PER_CYCLE);
    cycles =
        fmax(cycles, fmax(ARITHMETIC_LATENCY, (operation_count + load_count + 2) / ISSUE_WIDTH));
    /* LLVM carries a vector across basic blocks lane by lane unless it splits into halves. */
    if (!powerof2(loop.lane_count) && registers_per_vector > 1)
        cycles += 2 * (double)estimate->statement_count * lane_count;
    if (spill_count > 0)
        cycles = cycles * SPILL_SLOWDOWN + spill_count * SPILL_CYCLES;
    return cycles + load_count * LOAD_OVERHEAD;
}

static int64_t get_innermost_reduction_extent(const struct tiling_nest *nest,
                                              const struct tiling *tiling)
{
    for (int level = LEVEL_REDUCTION_1; level >= LEVEL_REDUCTION_0; level--)
        for (int axis = (int)nest->axis_count - 1; axis >= 0; axis--)
            if (nest->is_reduction[axis] && tiling->factors[level][axis] > 1)
                return tiling->factors[level][axis];
    return 1;
}

struct tiling_estimate estimate_register_tile(const struct tiling_nest *nest,
                                              const struct tiling_processor *processor,
                                              const struct tiling *tiling)
{
    struct tiling_nest storage;
    nest = apply_copy(nest, tiling, &storage);
    const int64_t *inner = tiling->factors[LEVEL_SPATIAL_3];
    const int64_t *middle = tiling->factors[LEVEL_SPATIAL_2];
    /* Where a level has only unit loops, the levels on both of its sides act as one. */
    double step_count = (double)multiply_level(nest, tiling->factors[LEVEL_REDUCTION_1]);
    bool includes_middle = step_count == 1;
    if (includes_middle || multiply_level(nest, middle) == 1)
        step_count *= (double)multiply_level(nest, tiling->factors[LEVEL_REDUCTION_0]);

    struct tiling_estimate estimate = {};
    for (int axis = 0; axis < nest->axis_count; axis++)
        estimate.register_tile[axis] = inner[axis] * (includes_middle ? middle[axis] : 1);
    struct vector_loop loop = find_vector_loop(nest, inner);
    int64_t element_count = multiply_level(nest, estimate.register_tile);
    int64_t register_lanes = MAX(processor->vector_bytes / nest->accesses[0].element_bytes, 1);
    estimate.statement_count = element_count / loop.lane_count;
    estimate.accumulator_count =
        estimate.statement_count * howmany(loop.lane_count, register_lanes);

    double entry_cycles = LOOP_ENTRY_CYCLES + 2 * (double)estimate.accumulator_count;
    double cycles =
        estimate_step(nest, processor, inner, loop, &estimate) + entry_cycles / step_count;
    cycles *= 1 + SHORT_LOOP_OVERHEAD / (double)get_innermost_reduction_extent(nest, tiling);
    estimate.arithmetic_cycles = cycles * count_iterations(nest) / (double)element_count;
    return estimate;
}

/* Caches and cores */

/*
 * A cache keeps what a loop reuses if the footprint of one iteration fits. So each loop outside
 * the first one whose footprint does not fit loads that footprint again.
 */
static double estimate_memory(const struct tiling_nest *nest,
                              const struct tiling_processor *processor, const struct tiling *tiling)
{
    /* Each cache counts at half and at full size, since replacement is not perfectly LRU. */
    struct {
        double capacity, line_cycles, run_cycles;
    } caches[] = {
        {(double)processor->l1_bytes / 2, L1_LINE_CYCLES, L1_RUN_CYCLES},
        {(double)processor->l1_bytes, L1_LINE_CYCLES, L1_RUN_CYCLES},
        {(double)processor->l2_bytes / 2, L2_LINE_CYCLES, L2_RUN_CYCLES},
        {(double)processor->l2_bytes, L2_LINE_CYCLES, L2_RUN_CYCLES},
    };
    int64_t tile[TILING_MAX_AXES];
    for (int axis = 0; axis < TILING_MAX_AXES; axis++)
        tile[axis] = 1;
    double cycles = 0, repeat_count = count_iterations(nest);
    size_t cache_index = 0;
    for (int level = TILING_LEVEL_COUNT - 1; level >= 0; level--) {
        for (int axis = (int)nest->axis_count - 1; axis >= 0; axis--) {
            if (tiling->factors[level][axis] == 1)
                continue;
            tile[axis] *= tiling->factors[level][axis];
            repeat_count /= (double)tiling->factors[level][axis];
            struct footprint total = {};
            for (int i = 0; i < nest->access_count; i++) {
                /* Up to the epilogue, the output is a local buffer. */
                bool is_contiguous =
                    nest->accesses[i].is_packed || (i == 0 && level > LEVEL_SPATIAL_1);
                struct footprint part =
                    get_footprint(nest, &nest->accesses[i], tile, is_contiguous);
                total.line_count += part.line_count;
                total.run_count += part.run_count;
                total.occupied_bytes += part.occupied_bytes;
            }
            /* One step of the register tile misses only if its own lines evict each other. */
            if (level == LEVEL_SPATIAL_3 &&
                total.occupied_bytes <= (double)processor->l1_bytes * MIN_CONFLICT_RATIO)
                continue;
            for (;
                 cache_index < COUNT(caches) && total.occupied_bytes > caches[cache_index].capacity;
                 cache_index++)
                cycles += repeat_count / 2 *
                          (total.line_count * caches[cache_index].line_cycles +
                           total.run_count * caches[cache_index].run_cycles);
            if (cache_index == COUNT(caches))
                return cycles;
        }
    }
    return cycles;
}

/* Sums that do not stay in registers are zeroed in one pass over memory, and read in another. */
static double estimate_local_line(const struct tiling_processor *processor, double local_bytes)
{
    double cycles = 1;
    if (local_bytes > (double)processor->l1_bytes / 2)
        cycles += L1_LINE_CYCLES;
    if (local_bytes > (double)processor->l2_bytes / 2)
        cycles += L2_LINE_CYCLES;
    return 2 * cycles;
}

static double estimate_epilogue(const struct tiling_nest *nest,
                                const struct tiling_processor *processor,
                                const struct tiling *tiling, const struct tiling_estimate *estimate)
{
    int64_t tile[TILING_MAX_AXES] = {};
    for (int axis = 0; axis < nest->axis_count; axis++)
        tile[axis] =
            tiling->factors[LEVEL_SPATIAL_2][axis] * tiling->factors[LEVEL_SPATIAL_3][axis];
    struct footprint output = get_footprint(nest, &nest->accesses[0], tile, false);
    double count = (double)multiply_level(nest, tiling->factors[LEVEL_SPATIAL_0]) *
                   (double)multiply_level(nest, tiling->factors[LEVEL_SPATIAL_1]);
    double line_cycles = L1_LINE_CYCLES;
    if (multiply_level(nest, tile) > multiply_level(nest, estimate->register_tile))
        line_cycles += estimate_local_line(processor, output.line_count * (double)LINE_BYTES);
    return count *
           (EPILOGUE_ENTRY_CYCLES + estimate_transposition(nest, &nest->accesses[0], output) +
            output.line_count * line_cycles + output.run_count * L1_RUN_CYCLES);
}

/* The share of the work that falls to the busiest core. */
static double get_core_share(const struct tiling_nest *nest, int64_t core_count,
                             const struct tiling *tiling)
{
    int64_t job_count = 1;
    int last_level = nest->copied_access != 0 ? LEVEL_SPATIAL_0 : LEVEL_SPATIAL_1;
    for (int level = LEVEL_SPATIAL_0; level <= last_level; level++)
        for (int axis = 0; axis < nest->axis_count && job_count <= core_count * JOBS_PER_CORE;
             axis++)
            job_count *= tiling->factors[level][axis];
    int64_t jobs_per_core = howmany(job_count, core_count);
    return (double)jobs_per_core / (double)job_count;
}

struct tiling_estimate estimate_tiling(const struct tiling_nest *nest,
                                       const struct tiling_processor *processor,
                                       const struct tiling *tiling)
{
    struct tiling_nest storage;
    const struct tiling_nest *computed = apply_copy(nest, tiling, &storage);
    struct tiling_estimate estimate = estimate_register_tile(computed, processor, tiling);
    double arithmetic =
        estimate.arithmetic_cycles + estimate_epilogue(computed, processor, tiling, &estimate);
    double memory = estimate_memory(computed, processor, tiling);
    estimate.cycles = fmax(arithmetic, memory) + SERIAL_FRACTION * fmin(arithmetic, memory);
    if (nest->copied_access != 0)
        estimate.cycles += estimate_copy(nest, tiling);
    estimate.cycles *= get_core_share(nest, processor->core_count, tiling);
    return estimate;
}
