/*
 * Ranks the tile sizes of a loop nest for a CPU, by an estimate of its cycles.
 * rpcstack/tuning/_tiling.py mirrors these types.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { TILING_MAX_AXES = 12, TILING_MAX_ACCESSES = 8 };

/* MetaSchedule's "SSRSRS" structure, from the outermost level. Each level has a loop per axis. */
enum tiling_level {
    LEVEL_SPATIAL_0,
    LEVEL_SPATIAL_1, /* the epilogue runs at the end of each iteration of this level */
    LEVEL_REDUCTION_0,
    LEVEL_SPATIAL_2,
    LEVEL_REDUCTION_1,
    LEVEL_SPATIAL_3,
    TILING_LEVEL_COUNT,
};

struct tiling_processor {
    int64_t vector_bytes;
    int64_t register_count; /* of vector registers */
    int64_t l1_bytes, l2_bytes;
    int64_t core_count;
    bool has_fma;
};

struct tiling_access {
    /* The address moves by strides[axis] elements once in every periods[axis] iterations. */
    int64_t strides[TILING_MAX_AXES], periods[TILING_MAX_AXES];
    int64_t element_bytes;
    bool is_packed; /* its layout is rewritten to the order in which it is read */
};

struct tiling_nest {
    int64_t axis_count, access_count;
    int64_t extents[TILING_MAX_AXES];
    int64_t max_inner_factor; /* for the last spatial and the last reduction level */
    /* If not 0, what one iteration of LEVEL_SPATIAL_0 reads of this access is first copied to a
     * compact buffer, with the innermost spatial axis last. */
    int64_t copied_access;
    bool is_reduction[TILING_MAX_AXES];
    struct tiling_access accesses[TILING_MAX_ACCESSES]; /* the first is the output */
};

/* An axis's factors multiply to its extent, and are 1 in the levels of the other kind. */
struct tiling {
    int64_t factors[TILING_LEVEL_COUNT][TILING_MAX_AXES];
};

struct tiling_estimate {
    double cycles;
    double arithmetic_cycles; /* on one core, if every access hit the first cache */
    /* The part of the output that stays in registers during the innermost reduction. */
    int64_t register_tile[TILING_MAX_AXES];
    int64_t accumulator_count;
    int64_t statement_count; /* after vectorization; the unroll limit must be at least this */
};

struct ranked_tiling {
    struct tiling tiling;
    struct tiling_estimate estimate;
};

struct tiling_estimate estimate_tiling(const struct tiling_nest *nest,
                                       const struct tiling_processor *processor,
                                       const struct tiling *tiling);
/* The same, much faster, without `cycles`. */
struct tiling_estimate estimate_register_tile(const struct tiling_nest *nest,
                                              const struct tiling_processor *processor,
                                              const struct tiling *tiling);

/* Stores up to `capacity` tilings with distinct register tiles, fastest first. Returns the count.
 */
size_t rank_tilings(const struct tiling_nest *nest, const struct tiling_processor *processor,
                    uint64_t seed, struct ranked_tiling *ranked, size_t capacity);
