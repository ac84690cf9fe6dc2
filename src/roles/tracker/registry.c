/* Names devices, recognises them when they reconnect, and bounds the number of lost ones. */
#include "roles/tracker/registry.h"

#include <utlist.h>

/* The devices that share a key and a reported name. */
struct name_group {
    struct device *devices;
    char *index_key;
    UT_hash_handle hh;
};

#define FOR_EACH_NAMED_DEVICE(group, each)                                                         \
    for (struct device * (each) = (group) ? (group)->devices : nullptr; (each);                    \
         (each) = (each)->name_link.next)

/* The length prefix keeps the pair unambiguous, whatever bytes a peer has put in either. */
static char *make_index_key(const char *key, const char *text)
{
    return format_string("%zu:%s%s", strlen(key), key, text);
}

struct pool *registry_find_pool(const struct registry *registry, const char *key)
{
    struct pool *pool;
    HASH_FIND_STR(registry->pools, key, pool);
    return pool;
}

struct device *registry_find_device(const struct registry *registry, json_int_t number)
{
    struct device *device;
    HASH_FIND(hh, registry->devices, &number, sizeof number, device);
    return device;
}

static struct device *find_device_by_id(const struct registry *registry,
                                        const struct identity *identity)
{
    if (!identity->id)
        return nullptr;
    AUTO_FREE char *index_key = make_index_key(identity->key, identity->id);
    struct device *device;
    HASH_FIND(id_handle, registry->devices_by_id, index_key, strlen(index_key), device);
    return device;
}

static struct name_group *find_name_group(const struct registry *registry,
                                          const struct identity *identity)
{
    AUTO_FREE char *index_key = make_index_key(identity->key, identity->name.text);
    struct name_group *group;
    HASH_FIND_STR(registry->name_groups, index_key, group);
    return group;
}

/* No two servers can listen at one address. */
static bool listens_at(const struct device *device, const char *address)
{
    return !device->is_proxied && string_equal(device->address, address);
}

struct peer *registry_find_stale_peer(const struct registry *registry,
                                      const struct identity *identity)
{
    const struct device *same_process = find_device_by_id(registry, identity);
    if (same_process && same_process->peer)
        return same_process->peer;
    const struct name_group *group = find_name_group(registry, identity);
    FOR_EACH_NAMED_DEVICE (group, device)
        if (device->peer && (identity->id || device->peer->is_silent) &&
            listens_at(device, identity->address.text))
            return device->peer;
    return nullptr;
}

/* A restarted server has another id and may have another port, so its name alone is enough. */
static struct device *find_lost_device(const struct registry *registry,
                                       const struct identity *identity)
{
    struct device *match = find_device_by_id(registry, identity);
    if (match)
        return match;
    const struct name_group *group = find_name_group(registry, identity);
    FOR_EACH_NAMED_DEVICE (group, device) {
        if (!device->peer && listens_at(device, identity->address.text))
            return device;
        match = device->peer ? match : device;
    }
    return match;
}

static void join_pool(struct registry *registry, struct device *device, const char *key)
{
    struct pool *pool = registry_find_pool(registry, key);
    if (!pool) {
        pool = check_allocation(calloc(1, sizeof *pool + strlen(key) + 1));
        memcpy(pool->key, key, strlen(key) + 1);
        HASH_ADD_STR(registry->pools, key, pool);
    }
    DL_APPEND2(pool->devices, device, pool_link.prev, pool_link.next);
    device->pool = pool;
    device->health.group = &pool->health;
}

static void leave_pool(struct registry *registry, struct device *device)
{
    struct pool *pool = device->pool;
    health_leave_group(&device->health);
    DL_DELETE2(pool->devices, device, pool_link.prev, pool_link.next);
    if (pool->devices)
        return;
    HASH_DEL(registry->pools, pool);
    free(pool);
}

static void join_name_group(struct registry *registry, struct device *device,
                            const struct identity *identity)
{
    const char *name = identity->name.text;
    struct name_group *group = find_name_group(registry, identity);
    if (!group) {
        group = NEW(struct name_group);
        group->index_key = make_index_key(identity->key, name);
        HASH_ADD_STR(registry->name_groups, index_key, group);
    }
    struct device *name_owner = group->devices;
    while (name_owner && !string_equal(name_owner->name, name))
        name_owner = name_owner->name_link.next;
    device->name = name_owner ? format_string("%s#%lld", name, device->number) : copy_string(name);
    device->reported_name = copy_string(name);
    device->name_group = group;
    DL_APPEND2(group->devices, device, name_link.prev, name_link.next);
}

static void leave_name_group(struct registry *registry, struct device *device)
{
    struct name_group *group = device->name_group;
    DL_DELETE2(group->devices, device, name_link.prev, name_link.next);
    if (group->devices)
        return;
    HASH_DEL(registry->name_groups, group);
    free(group->index_key);
    free(group);
}

static void replace_string(char **member, const char *text)
{
    free(*member);
    *member = text ? copy_string(text) : nullptr;
}

static void set_id(struct registry *registry, struct device *device, const char *id)
{
    if (device->id_key)
        HASH_DELETE(id_handle, registry->devices_by_id, device);
    free(device->id_key);
    replace_string(&device->id, id);
    device->id_key = id && *id ? make_index_key(device->pool->key, id) : nullptr;
    if (device->id_key)
        HASH_ADD_KEYPTR(id_handle, registry->devices_by_id, device->id_key, strlen(device->id_key),
                        device);
}

static void set_identity(struct registry *registry, struct device *device,
                         const struct identity *identity)
{
    replace_string(&device->host, identity->host.text);
    replace_string(&device->address, identity->address.text);
    set_id(registry, device, identity->id);
    device->is_proxied = identity->is_proxied;
}

static void set_evictable(struct registry *registry, struct device *device, bool is_evictable)
{
    // NOLINTBEGIN(clang-analyzer-core.NullDereference): it cannot follow utlist's invariants
    if (is_evictable && !device->eviction_link.prev) {
        DL_APPEND2(registry->evictable_devices, device, eviction_link.prev, eviction_link.next);
        registry->evictable_count++;
    } else if (!is_evictable && device->eviction_link.prev) {
        DL_DELETE2(registry->evictable_devices, device, eviction_link.prev, eviction_link.next);
        device->eviction_link.prev = nullptr;
        registry->evictable_count--;
    }
    // NOLINTEND(clang-analyzer-core.NullDereference)
}

static struct device *create_device(struct registry *registry, const struct identity *identity)
{
    struct device *device = NEW(struct device);
    device->number = ++registry->last_number;
    HASH_ADD(hh, registry->devices, number, sizeof device->number, device);
    join_pool(registry, device, identity->key);
    join_name_group(registry, device, identity);
    return device;
}

void registry_set_drained(struct registry *registry, struct device *device, bool is_drained)
{
    device->pool->drained_count -= device->is_drained;
    device->pool->drained_count += is_drained;
    device->is_drained = is_drained;
    set_evictable(registry, device, !device->peer && !is_drained);
}

struct device *registry_add_lost_device(struct registry *registry, const struct identity *identity)
{
    struct device *device = create_device(registry, identity);
    set_identity(registry, device, identity);
    set_evictable(registry, device, true);
    device_set_lost(device, true);
    return device;
}

/* An upstream server may register on a new connection before its old one is found to be dead. */
static struct device *find_connected_duplicate(const struct device *device)
{
    FOR_EACH_NAMED_DEVICE (device->name_group, other)
        if (other != device && other->peer && listens_at(other, device->address))
            return other;
    return nullptr;
}

/* An upstream server is named by its address, so it is a new device if it restarts on another port.
 */
static struct device *find_drained_predecessor(const struct device *device)
{
    if (device->id || device->pool->drained_count == 0)
        return nullptr;
    FOR_EACH_POOL_DEVICE (device->pool, other)
        if (other->is_drained && !other->peer && !other->id &&
            string_equal(other->host, device->host))
            return other;
    return nullptr;
}

static void inherit_drain(struct registry *registry, struct device *device)
{
    struct device *duplicate = find_connected_duplicate(device);
    struct device *predecessor = duplicate ? duplicate : find_drained_predecessor(device);
    if (!predecessor)
        return;
    registry_set_drained(registry, device, predecessor->is_drained);
    device->withheld_by = predecessor->withheld_by;
    if (!duplicate)
        registry_remove_device(registry, predecessor);
}

void registry_attach_peer(struct registry *registry, struct peer *peer,
                          const struct identity *identity)
{
    struct device *device = find_lost_device(registry, identity);
    bool is_new = !device;
    if (is_new)
        device = create_device(registry, identity);
    set_identity(registry, device, identity);
    set_evictable(registry, device, false);
    device->peer = peer;
    device->is_leaving = false;
    device->transition_time = get_monotonic_seconds();
    device->reported_session_count = -1;
    peer->device = device;
    if (is_new)
        inherit_drain(registry, device);
}

void registry_remove_device(struct registry *registry, struct device *device)
{
    ev_timer_stop(event_loop, &device->pause_timer);
    registry_set_drained(registry, device, false);
    set_evictable(registry, device, false);
    set_id(registry, device, nullptr);
    leave_name_group(registry, device);
    leave_pool(registry, device);
    HASH_DEL(registry->devices, device);
    free(device->name);
    free(device->reported_name);
    free(device->host);
    free(device->address);
    free(device->failures.last_error);
    free(device->grant.user);
    free(device->recent_sessions);
    json_decref(device->report_members);
    free(device);
}

struct device *registry_detach_peer(struct registry *registry, struct peer *peer)
{
    struct device *device = peer->device;
    while (registry->evictable_count >= LOST_DEVICE_COUNT_MAX)
        registry_remove_device(registry, registry->evictable_devices);
    peer->device = nullptr;
    device->peer = nullptr;
    health_set_in_service(&device->health, false);
    device_set_lost(device, true);
    bool must_keep_drain = device->is_drained && !device->is_stack_local;
    if ((!device->is_leaving || must_keep_drain) && !find_connected_duplicate(device)) {
        set_evictable(registry, device, !device->is_drained);
        return device;
    }
    struct device *first = device->pool->devices;
    struct device *remaining = first == device ? device->pool_link.next : first;
    registry_remove_device(registry, device);
    return remaining;
}
