/* Exports tile ranking to rpcstack.tuning. This is not a part of the public C interface. */
#include "tuning/tiling.h"

#include <rpcstack/error.h>

// NOLINTBEGIN(readability-redundant-parentheses): typeof requires them
RPCSTACK_API typeof(rank_tilings) rpcstack_tuning_rank_tilings;
RPCSTACK_API typeof(estimate_tiling) rpcstack_tuning_estimate_tiling;
// NOLINTEND(readability-redundant-parentheses)

size_t rpcstack_tuning_rank_tilings(const struct tiling_nest *nest,
                                    const struct tiling_processor *processor, uint64_t seed,
                                    struct ranked_tiling *ranked, size_t capacity)
{
    return rank_tilings(nest, processor, seed, ranked, capacity);
}

struct tiling_estimate rpcstack_tuning_estimate_tiling(const struct tiling_nest *nest,
                                                       const struct tiling_processor *processor,
                                                       const struct tiling *tiling)
{
    return estimate_tiling(nest, processor, tiling);
}
