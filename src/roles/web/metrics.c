/* Writes one metric family after another. */
#include "roles/web/metrics.h"

#include "base/error.h"

#include <stdio.h>

/* Pairs of a label's name and its value. */
#define LABELS(...) ((const char *const[]){__VA_ARGS__ __VA_OPT__(, ) nullptr})
#define DEVICE_LABELS(device, ...)                                                                 \
    LABELS("key", (device)->key, "device", (device)->name __VA_OPT__(, ) __VA_ARGS__)

struct metric_writer {
    FILE *stream;
    const char *name; /* of the current family, without the prefix */
};

static void begin_family(struct metric_writer *writer, const char *name, const char *type,
                         const char *help)
{
    writer->name = name;
    fprintf(writer->stream, "# HELP rpcstack_%s %s\n# TYPE rpcstack_%s %s\n", name, help, name,
            type);
}

/* A negative value is unknown, and is left out. */
static void write_sample(const struct metric_writer *writer, const char *const labels[],
                         double value)
{
    if (value < 0)
        return;
    FILE *stream = writer->stream;
    fprintf(stream, "rpcstack_%s", writer->name);
    for (const char *const *label = labels; *label; label += 2) {
        fprintf(stream, "%c%s=\"", label == labels ? '{' : ',', label[0]);
        for (const char *cursor = label[1]; *cursor; cursor++)
            fprintf(stream, strchr("\\\"\n", *cursor) ? "\\%c" : "%c",
                    *cursor == '\n' ? 'n' : *cursor);
        fputc('"', stream);
    }
    fprintf(stream, "%s %.15g\n", *labels ? "}" : "", value);
}

#define FOR_EACH_CHILD(status, each)                                                               \
    for (const struct child_status *(each) = (status)->children;                                   \
         (each) < (status)->children + (status)->child_count; (each)++)
#define FOR_EACH_DEVICE(status, each)                                                              \
    for (const struct device_status *(each) = (status)->devices;                                   \
         (each) < (status)->devices + (status)->device_count; (each)++)

static void write_children(struct metric_writer *writer, const struct stack_status *status)
{
    begin_family(writer, "child_up", "gauge", "Whether a child is ready.");
    FOR_EACH_CHILD (status, child)
        write_sample(writer, LABELS("child", child->name), child->state == STATUS_READY);
    begin_family(writer, "child_restarts_total", "counter", "Restarts of a child.");
    FOR_EACH_CHILD (status, child)
        write_sample(writer, LABELS("child", child->name), (double)child->restart_count);
}

static int compare_device_keys(const void *a, const void *b)
{
    return strcmp(((const struct device_status *)a)->key, ((const struct device_status *)b)->key);
}

/* Alerts need a series for these states even while no device is in them. */
static bool is_always_listed(enum device_state state)
{
    return state == DEVICE_FREE || state == DEVICE_BUSY || state == DEVICE_UNREACHABLE ||
           state == DEVICE_RESTED || state == DEVICE_LOST;
}

/* The devices must be sorted by key. */
static void write_device_counts(struct metric_writer *writer, const struct stack_status *status)
{
    begin_family(writer, "devices", "gauge", "Devices by key and state.");
    for (size_t index = 0; index < status->device_count;) {
        const char *key = status->devices[index].key;
        unsigned counts[DEVICE_STATE_COUNT] = {};
        while (index < status->device_count && string_equal(status->devices[index].key, key))
            counts[status->devices[index++].state]++;
        for (enum device_state state = 0; state < DEVICE_STATE_COUNT; state++)
            if (counts[state] || is_always_listed(state))
                write_sample(writer, LABELS("key", key, "state", device_state_get_name(state)),
                             counts[state]);
    }
}

static void write_devices(struct metric_writer *writer, const struct stack_status *status)
{
    begin_family(writer, "device_state", "gauge", "The state of each device, as a label.");
    FOR_EACH_DEVICE (status, device)
        write_sample(writer, DEVICE_LABELS(device, "state", device_state_get_name(device->state)),
                     1);
    begin_family(writer, "device_failures_total", "counter", "A device's failures by kind.");
    FOR_EACH_DEVICE (status, device)
        for (enum failure_kind kind = 0; kind < FAILURE_KIND_COUNT; kind++)
            write_sample(writer, DEVICE_LABELS(device, "kind", failure_kind_get_name(kind)),
                         (double)device->failure_counts[kind]);
    begin_family(writer, "device_last_error_info", "gauge", "A device's last error, as a label.");
    FOR_EACH_DEVICE (status, device)
        if (device->last_error)
            write_sample(writer, DEVICE_LABELS(device, "error", device->last_error), 1);
    begin_family(writer, "device_grants_total", "counter", "How often a device was granted.");
    FOR_EACH_DEVICE (status, device)
        write_sample(writer, DEVICE_LABELS(device), (double)device->grant_count);
    begin_family(writer, "device_recoveries_total", "counter",
                 "How often recover-command was run for a device.");
    FOR_EACH_DEVICE (status, device)
        write_sample(writer, DEVICE_LABELS(device), (double)device->recovery_count);
    begin_family(writer, "device_lost_seconds", "gauge", "How long a device has been lost.");
    FOR_EACH_DEVICE (status, device)
        write_sample(writer, DEVICE_LABELS(device), device->lost_seconds);
}

static void write_shards(struct metric_writer *writer, const struct stack_status *status)
{
    begin_family(writer, "shard_step", "gauge", "The training step that a shard has reached.");
    FOR_EACH_CHILD (status, child)
        write_sample(writer, LABELS("shard", child->name), (double)child->shard.step);
    begin_family(writer, "shard_rows", "gauge", "Rows in a shard's tables.");
    FOR_EACH_CHILD (status, child)
        write_sample(writer, LABELS("shard", child->name), (double)child->shard.row_count);
    begin_family(writer, "shard_bytes", "gauge", "Memory that a shard's variables take.");
    FOR_EACH_CHILD (status, child)
        write_sample(writer, LABELS("shard", child->name), (double)child->shard.byte_count);
    begin_family(writer, "shard_checkpoint_step", "gauge",
                 "The step of a shard's last checkpoint.");
    FOR_EACH_CHILD (status, child)
        write_sample(writer, LABELS("shard", child->name), (double)child->shard.checkpoint_step);
}

static int write_queues(struct metric_writer *writer, const struct stack_status *status)
{
    begin_family(writer, "waiting_clients", "gauge", "Requests that wait for a device.");
    for (size_t i = 0; i < json_array_size(status->queues); i++) {
        struct queue_status queue;
        if (queue_status_decode(json_array_get(status->queues, i), &queue) < 0)
            return -1;
        write_sample(writer, LABELS("key", queue.key), (double)queue.pending_count);
    }
    return 0;
}

static int write_sessions(struct metric_writer *writer, const struct stack_status *status)
{
    const char *outcome;
    json_t *count;
    begin_family(writer, "sessions_total", "counter", "Finished sessions by how they ended.");
    json_object_foreach (status->session_counts, outcome, count)
        write_sample(writer, LABELS("outcome", outcome), json_number_value(count));

    double wait_seconds = 0, grant_count = 0;
    if (json_is_object(status->history) && json_unpack(status->history, "{sF sF}", "waited_seconds",
                                                       &wait_seconds, "grants", &grant_count) < 0)
        return fail("the history in the status lacks waited_seconds or grants");
    begin_family(writer, "wait_seconds", "summary", "How long clients waited for their devices.");
    write_sample(&(struct metric_writer){writer->stream, "wait_seconds_sum"}, LABELS(),
                 wait_seconds);
    write_sample(&(struct metric_writer){writer->stream, "wait_seconds_count"}, LABELS(),
                 grant_count);
    return 0;
}

char *format_metrics(struct stack_status *status)
{
    char *text;
    size_t size;
    struct metric_writer writer = {check_allocation(open_memstream(&text, &size))};
    qsort(status->devices, status->device_count, sizeof *status->devices, compare_device_keys);
    write_children(&writer, status);
    write_device_counts(&writer, status);
    write_devices(&writer, status);
    write_shards(&writer, status);
    bool has_failed = write_queues(&writer, status) < 0 || write_sessions(&writer, status) < 0;
    fclose(writer.stream);
    if (!has_failed)
        return check_allocation(text);
    free(text);
    return nullptr;
}
