/* Adaptive polling before a blocking wait, with exponential backoff. */
#include "base/spin.h"

enum { BACKOFF_MAX = 255 };
constexpr double SPIN_SECONDS = 100e-6;

void spin_begin(struct spin *spin)
{
    if (spin->deadline > 0) /* the previous poll ended with an event */
        spin->backoff -= (spin->backoff + 7) / 8;
    spin->deadline = spin->waits_to_skip ? 0 : get_monotonic_seconds() + SPIN_SECONDS;
    spin->waits_to_skip -= spin->waits_to_skip > 0;
}

bool spin_should_continue(struct spin *spin)
{
    if (spin->deadline > 0 && get_monotonic_seconds() > spin->deadline) {
        spin->deadline = 0;
        spin->waits_to_skip = spin->backoff;
        spin->backoff = MIN(2 * spin->backoff + 1, BACKOFF_MAX);
    }
    return spin->deadline > 0;
}
