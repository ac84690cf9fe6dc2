/* Each struct has one table of members, which drives both its encoding and its decoding. */
#include "roles/stack_status.h"

#include "base/error.h"
#include "base/text.h"

enum member_type {
    MEMBER_STRING,
    MEMBER_INTEGER,
    MEMBER_REAL,
    MEMBER_BOOLEAN,
    MEMBER_TRUE_IF_FALSE, /* the field is true if the member is present and false */
    MEMBER_JSON,
    MEMBER_DEVICE_STATE,
    MEMBER_CHILD_STATE,
    MEMBER_FAILURE_COUNTS,
};

struct member {
    const char *name; /* nullptr ends a table */
    enum member_type type;
    size_t offset;
    bool is_omitted_if_unknown; /* otherwise it is null */
};

// clang-format off
#define DEVICE(name, type, field, ...) \
    {name, MEMBER_##type, offsetof(struct device_status, field), __VA_ARGS__}
static const struct member device_members[] = {
    DEVICE("number", INTEGER, number, true),
    DEVICE("key", STRING, key),
    DEVICE("name", STRING, name),
    DEVICE("address", STRING, address),
    DEVICE("state", DEVICE_STATE, state),
    DEVICE("lost_at", STRING, lost_at),
    DEVICE("lost_seconds", REAL, lost_seconds),
    DEVICE("failures", FAILURE_COUNTS, failure_counts),
    DEVICE("last_error", STRING, last_error),
    DEVICE("last_error_seconds", REAL, last_error_seconds),
    DEVICE("drained", BOOLEAN, is_drained_by_tracker),
    DEVICE("runtime", STRING, runtime),
    DEVICE("session", STRING, session),
    DEVICE("holder", STRING, holder),
    DEVICE("user", STRING, user),
    DEVICE("held_seconds", REAL, held_seconds),
    DEVICE("idle_seconds", REAL, idle_seconds),
    DEVICE("grants", INTEGER, grant_count, true),
    DEVICE("recoveries", INTEGER, recovery_count, true),
    DEVICE("recent", JSON, recent_sessions),
    DEVICE("child", STRING, child, true),
    DEVICE("account", STRING, account),
    DEVICE("program", STRING, program),
    {},
};

static const struct member shard_members[] = {
    {"step", MEMBER_INTEGER, offsetof(struct shard_status, step), true},
    {"rows", MEMBER_INTEGER, offsetof(struct shard_status, row_count), true},
    {"bytes", MEMBER_INTEGER, offsetof(struct shard_status, byte_count), true},
    {"checkpoint", MEMBER_INTEGER, offsetof(struct shard_status, checkpoint_step), true},
    {},
};

#define CHILD(name, type, field, ...) \
    {name, MEMBER_##type, offsetof(struct child_status, field), __VA_ARGS__}
static const struct member child_members[] = {
    CHILD("name", STRING, name),
    CHILD("role", STRING, role),
    CHILD("pid", INTEGER, pid),
    CHILD("host", STRING, host),
    CHILD("port", INTEGER, port),
    CHILD("state", CHILD_STATE, state),
    CHILD("restarts", INTEGER, restart_count),
    CHILD("key", STRING, key, true),
    CHILD("trouble", STRING, trouble, true),
    CHILD("runtime", STRING, runtime, true),
    CHILD("steerable", TRUE_IF_FALSE, is_uncontrollable, true),
    {},
};

static const struct member waiter_members[] = {
    {"peer", MEMBER_STRING, offsetof(struct waiter_status, peer)},
    {"user", MEMBER_STRING, offsetof(struct waiter_status, user)},
    {"priority", MEMBER_REAL, offsetof(struct waiter_status, priority)},
    {"waited_seconds", MEMBER_REAL, offsetof(struct waiter_status, waited_seconds)},
    {},
};

static const struct member queue_members[] = {
    {"key", MEMBER_STRING, offsetof(struct queue_status, key)},
    {"free", MEMBER_INTEGER, offsetof(struct queue_status, free_count)},
    {"pending", MEMBER_INTEGER, offsetof(struct queue_status, pending_count)},
    {"waiters", MEMBER_JSON, offsetof(struct queue_status, waiters)},
    {},
};

#define REPORT(name, type, field) {name, MEMBER_##type, offsetof(struct child_report, field)}
static const struct member report_members[] = {
    REPORT("trouble", STRING, trouble),
    REPORT("board", STRING, board),
    REPORT("steerable", TRUE_IF_FALSE, is_uncontrollable),
    REPORT("outcomes", JSON, outcome_counts),
    REPORT("devices", JSON, devices),
    REPORT("queues", JSON, queues),
    REPORT("sessions", JSON, session_counts),
    REPORT("history", JSON, history),
    {},
};

#define STACK(name, type, field, ...) \
    {name, MEMBER_##type, offsetof(struct stack_status, field), __VA_ARGS__}
static const struct member stack_members[] = {
    STACK("name", STRING, name),
    STACK("pid", INTEGER, pid),
    STACK("state", STRING, state),
    STACK("uptime_seconds", REAL, uptime_seconds),
    STACK("environment", JSON, environment),
    STACK("queues", JSON, queues),
    STACK("sessions", JSON, session_counts),
    STACK("history", JSON, history, true),
    {},
};
// clang-format on

const char *child_status_get_state_name(enum child_status_state state)
{
    static const char *const names[STATUS_STATE_COUNT] = {"waiting", "starting", "ready",
                                                          "stopping", "failed"};
    return names[state];
}

static bool decode_child_state(const char *name, enum child_status_state *state)
{
    for (*state = 0; name && *state < STATUS_STATE_COUNT; ++*state)
        if (string_equal(name, child_status_get_state_name(*state)))
            return true;
    return false;
}

static bool decode_failure_counts(json_t *value, json_int_t counts[FAILURE_KIND_COUNT])
{
    for (enum failure_kind kind = 0; kind < FAILURE_KIND_COUNT; kind++) {
        counts[kind] = -1;
        if (value && json_unpack(value, "{sI}", failure_kind_get_name(kind), &counts[kind]) < 0)
            return false;
    }
    return true;
}

/* `value` is nullptr if the member is absent or null. Returns false if it has another type. */
static bool decode_member(enum member_type type, json_t *value, void *field)
{
    switch (type) {
    case MEMBER_STRING:
        *(const char **)field = json_string_value(value);
        return !value || json_is_string(value);
    case MEMBER_INTEGER:
        *(json_int_t *)field = value ? json_integer_value(value) : -1;
        return !value || json_is_integer(value);
    case MEMBER_REAL:
        *(double *)field = value ? json_number_value(value) : -1;
        return !value || json_is_number(value);
    case MEMBER_BOOLEAN:
    case MEMBER_TRUE_IF_FALSE:
        *(bool *)field = type == MEMBER_BOOLEAN ? json_is_true(value) : json_is_false(value);
        return !value || json_is_boolean(value);
    case MEMBER_JSON:
        *(json_t **)field = value;
        return true;
    case MEMBER_DEVICE_STATE:
        *(enum device_state *)field =
            value ? device_state_parse(json_string_value(value)) : DEVICE_STATE_UNKNOWN;
        return !value || json_is_string(value);
    case MEMBER_CHILD_STATE:
        return decode_child_state(json_string_value(value), field);
    case MEMBER_FAILURE_COUNTS:
        return decode_failure_counts(value, field);
    }
    unreachable();
}

static int decode_record(const struct member *members, json_t *document, void *record)
{
    for (const struct member *member = members; member->name; member++) {
        json_t *value = json_object_get(document, member->name);
        if (!decode_member(member->type, json_is_null(value) ? nullptr : value,
                           (char *)record + member->offset))
            return fail("status member '%s' has an invalid value", member->name);
    }
    return 0;
}

static json_t *encode_failure_counts(const json_int_t counts[FAILURE_KIND_COUNT])
{
    json_t *object = counts[0] < 0 ? nullptr : json_object();
    for (enum failure_kind kind = 0; object && kind < FAILURE_KIND_COUNT; kind++)
        json_object_set_new(object, failure_kind_get_name(kind), json_integer(counts[kind]));
    return object;
}

/* Returns a new value, or nullptr if the field is unknown. */
static json_t *encode_member(enum member_type type, const void *field)
{
    switch (type) {
    case MEMBER_STRING:
        return json_string_nocheck(*(const char *const *)field);
    case MEMBER_INTEGER:
        return *(const json_int_t *)field < 0 ? nullptr : json_integer(*(const json_int_t *)field);
    case MEMBER_REAL:
        return *(const double *)field < 0 ? nullptr : json_from_seconds(*(const double *)field);
    case MEMBER_BOOLEAN:
        return json_boolean(*(const bool *)field);
    case MEMBER_TRUE_IF_FALSE:
        return *(const bool *)field ? json_false() : nullptr;
    case MEMBER_JSON:
        return json_incref(*(json_t *const *)field);
    case MEMBER_DEVICE_STATE:
        return json_string(device_state_get_name(*(const enum device_state *)field));
    case MEMBER_CHILD_STATE:
        return json_string(child_status_get_state_name(*(const enum child_status_state *)field));
    case MEMBER_FAILURE_COUNTS:
        return encode_failure_counts(field);
    }
    unreachable();
}

/* Adds the members to `object`, and returns it. */
static json_t *encode_record(const struct member *members, const void *record, json_t *object)
{
    for (const struct member *member = members; member->name; member++) {
        json_t *value = encode_member(member->type, (const char *)record + member->offset);
        if (value || !member->is_omitted_if_unknown)
            json_object_set_new(object, member->name, value ? value : json_null());
    }
    return object;
}

int child_report_decode(json_t *document, struct child_report *report)
{
    if (decode_record(report_members, document, report) < 0 ||
        decode_record(device_members, document, &report->device) < 0 ||
        decode_record(shard_members, document, &report->shard) < 0)
        return -1;
    report->document = json_incref(document);
    return 0;
}

int queue_status_decode(json_t *document, struct queue_status *queue)
{
    return decode_record(queue_members, document, queue);
}

int waiter_status_decode(json_t *document, struct waiter_status *waiter)
{
    return decode_record(waiter_members, document, waiter);
}

int stack_status_decode_devices(json_t *devices, size_t spare_count, struct stack_status *status)
{
    status->devices = check_allocation(
        calloc(json_array_size(devices) + spare_count + 1, sizeof *status->devices));
    for (status->device_count = 0; status->device_count < json_array_size(devices);
         status->device_count++) {
        struct device_status *device = &status->devices[status->device_count];
        if (decode_record(device_members, json_array_get(devices, status->device_count), device) <
            0)
            return -1;
        if (!device->key || !device->name || !device->address ||
            device->state == DEVICE_STATE_UNKNOWN)
            return fail("a device in the status lacks its key, name, address or state");
    }
    return 0;
}

int stack_status_decode(json_t *document, struct stack_status *status)
{
    *status = (struct stack_status){json_incref(document)};
    json_t *children, *devices;
    if (json_unpack(document, "{so so}", "children", &children, "devices", &devices) < 0)
        return fail("the status lacks its children or devices");
    status->children =
        check_allocation(calloc(json_array_size(children) + 1, sizeof *status->children));
    for (; status->child_count < json_array_size(children); status->child_count++) {
        struct child_status *child = &status->children[status->child_count];
        json_t *members = json_array_get(children, status->child_count);
        if (decode_record(child_members, members, child) < 0 ||
            decode_record(shard_members, members, &child->shard) < 0)
            return -1;
        if (!child->name || !child->role)
            return fail("a child in the status lacks its name or role");
    }
    if (decode_record(stack_members, document, status) < 0)
        return -1;
    return stack_status_decode_devices(devices, 0, status);
}

json_t *stack_status_encode(const struct stack_status *status)
{
    json_t *children = json_array(), *devices = json_array();
    for (size_t i = 0; i < status->child_count; i++) {
        json_t *child = encode_record(child_members, &status->children[i], json_object());
        json_array_append_new(children,
                              encode_record(shard_members, &status->children[i].shard, child));
    }
    for (size_t i = 0; i < status->device_count; i++)
        json_array_append_new(devices,
                              encode_record(device_members, &status->devices[i], json_object()));
    json_t *document = encode_record(stack_members, status, json_object());
    json_object_set_new(document, "children", children);
    json_object_set_new(document, "devices", devices);
    return document;
}

void stack_status_clear(struct stack_status *status)
{
    free(status->children);
    free(status->devices);
    json_decref(status->document);
    *status = (struct stack_status){};
}
