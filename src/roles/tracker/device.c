/* Derives a device's state from its record. */
#include "roles/tracker/device.h"

/* A watcher reconnects and repeats its request well within this time. */
constexpr double WATCHER_GRACE_SECONDS = 5;

void device_set_lost(struct device *device, bool is_lost)
{
    if (is_lost && !device_is_lost(device)) {
        device->lost_time = get_monotonic_seconds();
        device->lost_wall_time = time(nullptr);
    } else if (!is_lost) {
        device->lost_time = 0;
    }
}

void device_wait_for_watcher(struct device *device)
{
    device->withheld_by = nullptr;
    device->watcher_deadline = get_monotonic_seconds() + WATCHER_GRACE_SECONDS;
}

bool device_is_held(const struct device *device)
{
    return device->peer && !device->peer->offers &&
           (device->grant.is_open || device_state_is_held(device->report.state));
}

bool device_is_drained(const struct device *device)
{
    return device->is_drained || device->withheld_by || device->watcher_deadline > 0 ||
           (device->peer && device_state_is_drained(device->report.state));
}

enum device_state device_get_state(const struct device *device)
{
    enum health_state health = health_get_state(&device->health);
    return device_state_compute(&(struct device_condition){
        .is_lost = device_is_lost(device),
        .is_silent = device->peer && device->peer->is_silent,
        .is_held = device_is_held(device),
        .is_drained = device_is_drained(device),
        .is_offered = device->peer && device->peer->offers,
        .is_suspect = health == HEALTH_SUSPECT,
        .is_rested = health == HEALTH_RESTED,
        .unused_streak = device->unused_streak,
    });
}

double device_get_idle_seconds(const struct device *device)
{
    if (!device_is_held(device))
        return get_monotonic_seconds() - device->transition_time;
    return device->report.session_id ? device->report.idle_seconds : -1;
}
