/* Saves drained devices as a JSON array, and restores them as lost devices. */
#include "roles/tracker/drain_store.h"

#include "base/error.h"
#include "base/log.h"
#include "os/state_directory.h"
#include "os/workdir.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

struct drain_record {
    const char *key, *name, *host, *address, *id;
    int is_proxied, is_drained, is_withheld;
    int supervisor_pid; /* if not 0, the record expires with that supervisor */
};

static char *get_store_path(int port)
{
    char hostname[HOST_MAX] = "";
    gethostname(hostname, sizeof hostname - 1); /* a home directory may be shared between hosts */
    AUTO_FREE char *directory = get_state_directory();
    return directory ? format_string("%s/drains/%s-%d.json", directory, hostname, port) : nullptr;
}

static bool is_withheld_by_watcher(const struct device *device)
{
    return (device->withheld_by || device->watcher_deadline > 0) && !device->is_leaving;
}

static json_t *encode_record(const struct device *device)
{
    /* A proxy makes a new id for each session. */
    const char *id = device->is_proxied ? "" : device->id;
    return json_pack("{ss ss ss ss ss? sb sb sb si}", "key", device->pool->key, "name",
                     device->reported_name, "host", device->host, "address", device->address, "id",
                     id, "proxied", device->is_proxied, "drained", device->is_drained, "withheld",
                     is_withheld_by_watcher(device), "supervisor",
                     device->is_stack_local ? getppid() : 0);
}

static int decode_record(json_t *members, struct drain_record *record)
{
    json_t *id;
    if (json_unpack(members, "{ss ss ss ss so sb sb sb si}", "key", &record->key, "name",
                    &record->name, "host", &record->host, "address", &record->address, "id", &id,
                    "proxied", &record->is_proxied, "drained", &record->is_drained, "withheld",
                    &record->is_withheld, "supervisor", &record->supervisor_pid) < 0)
        return -1;
    record->id = json_string_value(id);
    return 0;
}

/* Equal for devices that the registry could mistake for each other when their servers restart. */
static char *format_sibling_key(const struct device *device)
{
    return format_string("%s\n%s", device->id ? device->reported_name : device->host,
                         device->pool->key);
}

/* Includes the siblings of drained devices, so that each server finds its own record. */
static json_t *encode_records(const struct registry *registry, bool *must_persist)
{
    json_auto_t *sibling_keys = json_object();
    FOR_EACH_DEVICE (registry, device)
        if (device->is_drained || is_withheld_by_watcher(device)) {
            AUTO_FREE char *key = format_sibling_key(device);
            json_object_set_new(sibling_keys, key, json_true());
            *must_persist |= device->is_drained && !device->is_stack_local;
        }
    json_t *records = json_array();
    FOR_EACH_DEVICE (registry, device) {
        AUTO_FREE char *key = format_sibling_key(device);
        if (json_object_get(sibling_keys, key))
            json_array_append_new(records, encode_record(device));
    }
    return records;
}

static int write_records(const json_t *records, int port, bool must_sync)
{
    AUTO_FREE char *path = get_store_path(port);
    if (!path)
        return -1;
    if (json_array_size(records) == 0)
        return unlink(path) < 0 && errno != ENOENT ? fail("cannot remove %s: %m", path) : 0;
    AUTO_FREE char *directory = get_dirname(path), *temporary_path = format_string("%s.new", path);
    AUTO_FREE char *text = check_allocation(json_dumps(records, JSON_INDENT(1)));
    if (make_directories(directory) < 0)
        return -1;
    AUTO_CLOSE int fd = open(temporary_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0 || write_all(fd, text, strlen(text)) < 0 || (must_sync && fsync(fd) < 0) ||
        rename(temporary_path, path) < 0)
        return fail("cannot write %s: %m", path);
    return 0;
}

void drain_store_save(struct drain_store *store)
{
    bool must_persist = false;
    json_auto_t *records = encode_records(store->registry, &must_persist);
    store->is_dirty = false;
    if (!json_equal(records, store->saved_records)) {
        store->last_save_time = get_monotonic_seconds();
        if (write_records(records, store->port, must_persist) == 0) {
            json_decref(store->saved_records);
            store->saved_records = json_incref(records);
        } else if (must_persist || json_array_size(store->saved_records) > 0) {
            store->is_dirty = true;
            set_error("drains and resumes apply, but will not survive a restart: %s",
                      get_error_message());
            if (is_new_error(&store->error))
                log_error("%s", get_error_message());
            return;
        }
    }
    free(store->error);
    store->error = nullptr;
}

void drain_store_flush(struct drain_store *store)
{
    if (store->is_dirty && store->registry)
        drain_store_save(store);
}

void drain_store_mark_changed(struct drain_store *store)
{
    store->is_dirty = true;
    if (get_monotonic_seconds() - store->last_save_time >= 1)
        drain_store_flush(store);
}

void drain_store_record_attach(struct drain_store *store)
{
    store->is_dirty |= json_array_size(store->saved_records) > 0;
}

static void restore_device(struct registry *registry, const struct drain_record *record)
{
    struct identity identity = {record->key,
                                make_label(record->name),
                                make_label(record->host),
                                make_label(record->address),
                                record->id,
                                record->is_proxied};
    struct device *device = registry_add_lost_device(registry, &identity);
    registry_set_drained(registry, device, record->is_drained);
    if (record->is_withheld)
        device_wait_for_watcher(device);
    device->is_stack_local = record->supervisor_pid;
}

int drain_store_open(struct drain_store *store, struct registry *registry, int port)
{
    *store = (struct drain_store){registry, port, json_array()};
    AUTO_FREE char *path = get_store_path(port);
    if (!path || access(path, F_OK) < 0)
        return 0;
    json_error_t error;
    json_auto_t *records = json_load_file(path, 0, &error);
    if (!json_is_array(records))
        return fail("cannot read the saved drains in %s: %s; remove the file to resume all devices",
                    path, *error.text ? error.text : "not an array");
    size_t index, drained_count = 0;
    json_t *members;
    json_array_foreach (records, index, members) {
        struct drain_record record;
        if (decode_record(members, &record) < 0)
            return fail("record %zu of the saved drains in %s is invalid; remove the file to "
                        "resume all devices",
                        index, path);
        if (record.supervisor_pid && record.supervisor_pid != getppid())
            continue;
        restore_device(registry, &record);
        drained_count += record.is_drained ? 1 : 0;
    }
    if (drained_count > 0)
        log_warning("devices that are still drained: %zu; run `rpcstack resume`, or remove %s "
                    "while the tracker is stopped",
                    drained_count, path);
    json_decref(store->saved_records);
    store->saved_records = json_incref(records);
    drain_store_save(store); /* drops expired records */
    return 0;
}
