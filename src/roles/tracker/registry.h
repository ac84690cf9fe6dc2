/* All devices of a tracker, indexed so that a reconnecting server is found in constant time. */
#pragma once

#include "roles/tracker/device.h"
#include "roles/tracker/identity.h"

enum { LOST_DEVICE_COUNT_MAX = 1024 };

/* All zero is an empty registry. */
struct registry {
    struct device *devices; /* by number, oldest first */
    struct device *devices_by_id;
    struct name_group *name_groups;
    struct pool *pools;
    struct device *evictable_devices; /* neither connected nor drained; oldest first */
    size_t evictable_count;
    json_int_t last_number;
};

#define FOR_EACH_DEVICE(registry, each)                                                            \
    for (struct device * (each) = (registry)->devices; (each); (each) = (each)->hh.next)

struct pool *registry_find_pool(const struct registry *registry, const char *key);
struct device *registry_find_device(const struct registry *registry, json_int_t number);

/* The half-open connection of a server that has reconnected, or nullptr. */
struct peer *registry_find_stale_peer(const struct registry *registry,
                                      const struct identity *identity);
/* Sets peer->device to the lost device that has this identity, or to a new one. */
void registry_attach_peer(struct registry *registry, struct peer *peer,
                          const struct identity *identity);
/* For a connection that ends. Returns any remaining device of the key, or nullptr. */
struct device *registry_detach_peer(struct registry *registry, struct peer *peer);
struct device *registry_add_lost_device(struct registry *registry, const struct identity *identity);
/* A drained device is never evicted, since it would return as an undrained one. */
void registry_set_drained(struct registry *registry, struct device *device, bool is_drained);
/* Only for a device that has no connection. */
void registry_remove_device(struct registry *registry, struct device *device);
