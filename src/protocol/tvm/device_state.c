/* Computes device states, and converts them to and from their names. */
#include "protocol/tvm/device_state.h"

#include "base/util.h"

static const char *const names[DEVICE_STATE_COUNT] = {
    [DEVICE_STARTING] = "starting",
    [DEVICE_FREE] = "free",
    [DEVICE_BUSY] = "busy",
    [DEVICE_DRAINING] = "draining",
    [DEVICE_DRAINED] = "drained",
    [DEVICE_UNREACHABLE] = "unreachable",
    [DEVICE_SUSPECT] = "suspect",
    [DEVICE_RESTED] = "rested",
    [DEVICE_LOST] = "lost",
    [DEVICE_SILENT] = "silent",
    [DEVICE_UNREGISTERED] = "unregistered",
};

enum device_state device_state_compute(const struct device_condition *condition)
{
    if (condition->is_silent)
        return DEVICE_SILENT;
    if (condition->is_lost)
        return DEVICE_LOST;
    if (condition->is_held)
        return condition->is_drained ? DEVICE_DRAINING : DEVICE_BUSY;
    if (condition->is_drained)
        return DEVICE_DRAINED;
    if (!condition->is_offered)
        return DEVICE_STARTING;
    if (condition->is_rested)
        return DEVICE_RESTED;
    if (condition->is_suspect)
        return DEVICE_SUSPECT;
    return condition->unused_streak >= UNREACHABLE_STREAK ? DEVICE_UNREACHABLE : DEVICE_FREE;
}

const char *device_state_get_name(enum device_state state)
{
    return names[state];
}

enum device_state device_state_parse(const char *name)
{
    for (enum device_state state = 0; name && state < DEVICE_STATE_COUNT; state++)
        if (string_equal(names[state], name))
            return state;
    return DEVICE_STARTING;
}
