/*
 * Waking an idle CPU takes longer than a small round trip, so a waiter polls briefly before it
 * blocks. Polling always fails when the peer needs the same CPU, so each failure doubles the number
 * of waits that skip it.
 */
#pragma once

#include "base/util.h"

/* Zero-initialise it. */
struct spin {
    double deadline; /* 0 unless polling */
    unsigned backoff, waits_to_skip;
};

/* Call it as each wait begins, and then poll without blocking for as long as
 * spin_should_continue(). */
void spin_begin(struct spin *spin);
bool spin_should_continue(struct spin *spin);
