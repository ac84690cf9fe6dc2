/* Tile ranking: invariants over random nests, and the preferences that make a kernel fast. */
#include "tuning/tiling.h"
#include "base/util.h"
#include "unit.h"

#include <math.h>

enum { ROW_AXIS, COLUMN_AXIS, DEPTH_AXIS, CAPACITY = 8 };

static const struct tiling_processor AVX2 = {32, 16, 32 << 10, 1 << 20, 1, true};
static const struct tiling_processor AVX512 = {64, 32, 32 << 10, 1 << 20, 1, true};

/* output[row][column] += left[row][depth] * right[depth][column], in float32. */
static struct tiling_nest make_product(int64_t row_count, int64_t column_count, int64_t depth)
{
    return (struct tiling_nest){
        .axis_count = 3,
        .access_count = 3,
        .extents = {row_count, column_count, depth},
        .max_inner_factor = 64,
        .is_reduction = {[DEPTH_AXIS] = true},
        .accesses = {{{column_count, 1, 0}, {1, 1, 1}, 4},
                     {{depth, 0, 1}, {1, 1, 1}, 4},
                     {{0, 1, column_count}, {1, 1, 1}, 4}},
    };
}

static struct ranked_tiling find_best(const struct tiling_nest *nest,
                                      const struct tiling_processor *processor)
{
    struct ranked_tiling ranked[CAPACITY];
    assert_true(rank_tilings(nest, processor, 1, ranked, CAPACITY) > 0);
    return ranked[0];
}

static void check_factors(const struct tiling_nest *nest, const struct tiling *tiling)
{
    for (int axis = 0; axis < nest->axis_count; axis++) {
        int64_t product = 1;
        for (int level = 0; level < TILING_LEVEL_COUNT; level++) {
            bool is_reduction = level == LEVEL_REDUCTION_0 || level == LEVEL_REDUCTION_1;
            int64_t factor = tiling->factors[level][axis];
            assert_true(factor == 1 || is_reduction == nest->is_reduction[axis]);
            assert_true(level < LEVEL_REDUCTION_1 || factor <= nest->max_inner_factor);
            product *= factor;
        }
        assert_int_equal(product, nest->extents[axis]);
    }
}

static void test_ranking_of_random_nests_is_valid_and_sorted(void **)
{
    static const int64_t extents[] = {1, 2, 7, 12, 49, 64, 97, 384, 1000, 4096, 30522, 1000003};
    unsigned seed = 1;
    for (uint64_t round = 0; round < 100; round++) {
        int64_t sizes[3];
        for (size_t i = 0; i < COUNT(sizes); i++)
            sizes[i] = extents[(size_t)rand_r(&seed) % COUNT(extents)];
        struct tiling_nest nest = make_product(sizes[0], sizes[1], sizes[2]);
        nest.copied_access = round % 3 == 0 ? 2 : 0;
        struct tiling_processor processor = round % 2 ? AVX2 : AVX512;
        processor.core_count = 1 + rand_r(&seed) % 12;
        struct ranked_tiling ranked[CAPACITY];
        size_t count = rank_tilings(&nest, &processor, round, ranked, CAPACITY);
        assert_true(count > 0);
        for (size_t i = 0; i < count; i++) {
            double cycles = ranked[i].estimate.cycles;
            check_factors(&nest, &ranked[i].tiling);
            assert_true(isfinite(cycles) && cycles > 0);
            assert_true(i == 0 || cycles >= ranked[i - 1].estimate.cycles);
            assert_true(cycles == estimate_tiling(&nest, &processor, &ranked[i].tiling).cycles);
        }
    }
}

static void test_best_tiling_uses_whole_vectors_and_fits_registers(void **)
{
    struct tiling_nest nest = make_product(336, 384, 200);
    const struct tiling_processor *processors[] = {&AVX2, &AVX512};
    for (size_t i = 0; i < COUNT(processors); i++) {
        struct ranked_tiling best = find_best(&nest, processors[i]);
        int64_t lane_count = best.tiling.factors[LEVEL_SPATIAL_3][COLUMN_AXIS];
        assert_true(powerof2(lane_count) && lane_count * 4 >= processors[i]->vector_bytes);
        assert_true(best.estimate.accumulator_count >= 8);
        assert_true(best.estimate.accumulator_count <= processors[i]->register_count - 2);
    }
}

static void test_best_tiling_divides_work_among_cores(void **)
{
    struct tiling_nest nest = make_product(96, 192, 200);
    struct tiling_processor six_cores = AVX2;
    six_cores.core_count = 6;
    double speedup =
        find_best(&nest, &AVX2).estimate.cycles / find_best(&nest, &six_cores).estimate.cycles;
    assert_true(speedup > 5);
}

static void test_copy_pays_off_only_with_reuse(void **)
{
    struct tiling_nest large = make_product(512, 512, 512), thin = make_product(2, 512, 512);
    double large_cycles = find_best(&large, &AVX2).estimate.cycles;
    double thin_cycles = find_best(&thin, &AVX2).estimate.cycles;
    large.copied_access = thin.copied_access = 2;
    assert_true(find_best(&large, &AVX2).estimate.cycles < large_cycles);
    assert_true(find_best(&thin, &AVX2).estimate.cycles > thin_cycles);
}

RUN_TESTS(TEST(test_ranking_of_random_nests_is_valid_and_sorted),
          TEST(test_best_tiling_uses_whole_vectors_and_fits_registers),
          TEST(test_best_tiling_divides_work_among_cores), TEST(test_copy_pays_off_only_with_reuse))
