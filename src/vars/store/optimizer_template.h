/* Included by optimizer.c once for each REAL type, whose name TYPED() adds as a prefix. */

static void TYPED(initialize)(void *untyped_values, size_t count, uint64_t key, double scale)
{
    REAL *values = untyped_values;
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = hash_u64(key + (i + 1) * 0x9e3779b97f4a7c15) >> 40;
        values[i] = scale == 0 ? 0 : (REAL)(((double)bits * 0x1p-23 - 1) * scale);
    }
}

static void TYPED(add)(void *untyped_sum, const void *untyped_addend, size_t count)
{
    REAL *restrict sum = untyped_sum;
    const REAL *restrict addend = untyped_addend;
    for (size_t i = 0; i < count; i++)
        sum[i] += addend[i];
}

/* With an epsilon of 0, an element that never had a gradient must not become 0 / 0. */
static inline REAL TYPED(guard_denominator)(REAL denominator)
{
    return denominator == 0 ? (REAL)INFINITY : denominator;
}

static void TYPED(update)(const struct optimizer *optimizer, void *untyped_values, void *state,
                          size_t state_stride, const void *untyped_sum, size_t divisor,
                          size_t count)
{
    REAL *restrict values = untyped_values, *restrict first = state;
    REAL *restrict second = (REAL *)((char *)state + state_stride);
    const REAL *restrict sum = untyped_sum;
    const REAL n = (REAL)divisor, rate = (REAL)optimizer->rate, epsilon = (REAL)optimizer->epsilon;
    const REAL weight1 = (REAL)(1 - optimizer->beta1), weight2 = (REAL)(1 - optimizer->beta2);
    const REAL step_size = (REAL)optimizer->step_size;
    const REAL correction = (REAL)optimizer->second_moment_correction;
    switch (optimizer->rule) {
    case RULE_ASSIGN:
        for (size_t i = 0; i < count; i++)
            values[i] = sum[i] / n;
        break;
    case RULE_SGD:
        for (size_t i = 0; i < count; i++)
            values[i] -= rate * (sum[i] / n);
        break;
    case RULE_ADAGRAD:
        for (size_t i = 0; i < count; i++) {
            REAL gradient = sum[i] / n;
            first[i] += gradient * gradient;
            values[i] -= rate * gradient / TYPED(guard_denominator)(sqrt(first[i]) + epsilon);
        }
        break;
    case RULE_ADAM:
        for (size_t i = 0; i < count; i++) {
            REAL gradient = sum[i] / n;
            first[i] += weight1 * (gradient - first[i]);
            second[i] += weight2 * (gradient * gradient - second[i]);
            values[i] -= step_size * first[i] /
                         TYPED(guard_denominator)(sqrt(second[i]) * correction + epsilon);
        }
        break;
    }
}

const struct arithmetic TYPED(arithmetic) = {TYPED(initialize), TYPED(add), TYPED(update)};

#undef REAL
#undef TYPED
