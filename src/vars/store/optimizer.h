/* The arithmetic of updates, for float and for double. */
#pragma once

#include "vars/protocol/messages.h"

/* The parameters of one update. */
struct optimizer {
    enum rule_kind rule;
    double rate, beta1, beta2, epsilon;
    double step_size, second_moment_correction; /* Adam's, with bias correction */
};

/* The number of optimizer state elements for each element of the value. */
static inline size_t get_optimizer_state_count(enum rule_kind rule)
{
    return rule == RULE_ADAM ? 2 : rule == RULE_ADAGRAD;
}

struct arithmetic {
    /* Uniform in [-scale, scale), and a function of only the key and the element's index. */
    void (*initialize)(void *values, size_t count, uint64_t key, double scale);
    void (*add)(void *sum, const void *addend, size_t count);
    /* The gradient is sum / divisor. Adam's second moment is `state_stride` bytes after its first.
     */
    void (*update)(const struct optimizer *optimizer, void *values, void *state,
                   size_t state_stride, const void *sum, size_t divisor, size_t count);
};

extern const struct arithmetic float_arithmetic, double_arithmetic;
