/* The state of a device, as `status` shows it. The tracker and the servers compute it here. */
#pragma once

enum device_state {
    DEVICE_STARTING,
    DEVICE_FREE,
    DEVICE_BUSY,
    DEVICE_DRAINING,
    DEVICE_DRAINED,
    DEVICE_UNREACHABLE,
    DEVICE_SUSPECT,
    DEVICE_RESTED,
    DEVICE_LOST,
    DEVICE_SILENT,
    DEVICE_UNREGISTERED, /* only the server's own stack can tell */
    DEVICE_STATE_COUNT,
};

/* This many consecutive grants whose client never connected make a device unreachable. */
enum { UNREACHABLE_STREAK = 3 };

/* A caller leaves zero what it cannot observe. */
struct device_condition {
    bool is_lost;
    bool is_silent; /* the server is connected to the tracker, but has stopped polling */
    bool is_held;
    bool is_drained;
    bool is_offered;
    bool is_suspect, is_rested;
    unsigned unused_streak;
};

enum device_state device_state_compute(const struct device_condition *condition);

const char *device_state_get_name(enum device_state state);
/* Returns DEVICE_STARTING for nullptr and for a name that is not defined. */
enum device_state device_state_parse(const char *name);

static inline bool device_state_is_held(enum device_state state)
{
    return state == DEVICE_BUSY || state == DEVICE_DRAINING;
}

static inline bool device_state_is_drained(enum device_state state)
{
    return state == DEVICE_DRAINED || state == DEVICE_DRAINING;
}
