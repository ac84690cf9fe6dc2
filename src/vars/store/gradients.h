/* Accumulates and applies gradients. The sum is by rank, so it does not depend on arrival order. */
#pragma once

#include "vars/store/change.h"

/* Takes ownership of a send until its variable's next update. */
void store_add_gradient(struct store *store, struct change *gradient);
/* Applies and frees all gradients. `trainer_count` is the divisor of their sum. */
void store_apply_gradients(struct store *store, size_t trainer_count);

constexpr int64_t ANY_RANK = -1;
constexpr int64_t ANY_SERIAL = -1;
/* Discards the gradients that match both arguments. */
void store_discard_gradients(struct store *store, int64_t rank, int64_t serial);
