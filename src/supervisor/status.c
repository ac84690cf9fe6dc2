/* Merges the children's reports into the stack's status. */
#include "supervisor/status.h"

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "net/local_client.h"
#include "supervisor/environment.h"

#include <utlist.h>

/* The time for identifying new local holders. Any that remain are identified by a later status. */
constexpr double HOLDER_SEARCH_SECONDS = 0.01;

struct status_builder {
    struct stack_status status;
    struct strings owned_strings; /* those in `status` that no report holds */
    int64_t report_sequence;      /* of this poll; a later poll may be pending already */
};

/* Takes ownership of `text`, and returns a copy that lasts as long as the builder. */
static const char *retain_string(struct status_builder *builder, char *text)
{
    strings_add(&builder->owned_strings, text);
    free(text);
    return builder->owned_strings.items[builder->owned_strings.count - 1];
}

static const char *get_trouble(struct status_builder *builder, const struct child *child)
{
    const struct process *process = &child->process;
    const char *trouble = child->error ? child->error : process->report.trouble;
    if (!trouble && child->state == CHILD_READY &&
        process->reported_sequence < builder->report_sequence)
        trouble = "the child does not answer, so its status may be stale or incomplete";
    return trouble ? retain_string(builder, escape_text(trouble)) : nullptr;
}

static void add_child(struct status_builder *builder, const struct child *child)
{
    const struct process *process = &child->process;
    builder->status.children[builder->status.child_count++] = (struct child_status){
        .name = child->spec->name,
        .role = role_kinds[child->spec->role].name,
        .host = child->port ? child->host.text : nullptr,
        .key = child->spec->settings.key,
        .runtime = process->report.device.runtime,
        .trouble = get_trouble(builder, child),
        .pid = process->pid ? process->pid : -1,
        .port = child->port ? child->port : -1,
        .restart_count = MAX(child->start_count, 1) - 1,
        .state = child_get_status_state(child),
        .is_uncontrollable = process->report.is_uncontrollable,
        .shard = process->report.shard,
    };
}

/* The tracker appends '#' and a number to a name that two servers of this host share. */
static bool is_served_by(const struct device_status *device, const struct child *server,
                         const char *name)
{
    const struct settings *settings = &server->spec->settings;
    if (device->child || !string_equal(device->key, settings->key))
        return false;
    json_int_t number = server->process.report.device.number;
    if (settings->command && server->spec->joins_own_tracker && number >= 0)
        return number == device->number;
    AUTO_FREE char *port = format_string(
        ":%d", settings->custom_addr.port ? settings->custom_addr.port : server->port);
    const char *suffix = skip_prefix(device->name, name);
    return ends_with(device->address, port) &&
           (settings->command || (suffix && strchr("#", *suffix)));
}

/* A server's report is more recent than the tracker's, but lacks the tracker's decisions. */
static void merge_server_report(struct device_status *device, const struct child_report *report)
{
    const struct device_status *own = &report->device;
    bool is_granted = device->holder && !own->holder;
    bool is_tracker_state = device->state == DEVICE_RESTED || device->state == DEVICE_SUSPECT ||
                            device->state == DEVICE_UNREACHABLE || device->state == DEVICE_SILENT ||
                            device->is_drained_by_tracker;
    device->runtime = own->runtime;
    if (!is_granted && !(own->state == DEVICE_FREE && is_tracker_state)) {
        device->state = own->state;
        device->session = own->session;
        device->holder = own->holder;
        device->held_seconds = own->held_seconds;
        device->idle_seconds = own->idle_seconds;
    }
    if (report->trouble && own->state != DEVICE_LOST)
        device->state = DEVICE_UNREGISTERED;
}

/* A server of this stack is listed even if its tracker is remote, or does not know it. */
static void add_own_device(struct status_builder *builder, const struct child *server,
                           json_t *empty_array)
{
    struct stack_status *status = &builder->status;
    const struct child_report *report = &server->process.report;
    bool has_state = report->device.state != DEVICE_STATE_UNKNOWN;
    const char *name =
        report->board
            ? retain_string(builder, format_string("%s@%s", server->spec->name, report->board))
            : server->spec->name;
    struct device_status *device = nullptr;
    for (size_t i = 0; i < status->device_count; i++)
        if (is_served_by(&status->devices[i], server, name))
            device = &status->devices[i];
    if (!device && !has_state)
        return;
    if (!device) {
        struct label address = endpoint_format(server->host.text, server->port);
        device = &status->devices[status->device_count++];
        *device = report->device;
        device->number = -1; /* that of a command server is valid only for its own tracker */
        device->key = server->spec->settings.key;
        device->name = name;
        device->address = server->port ? retain_string(builder, copy_string(address.text)) : "";
        device->recent_sessions = empty_array;
    }
    device->child = server->spec->name;
    if (server->spec->role == ROLE_COMMAND_SERVER)
        device->name = name;
    else if (has_state)
        merge_server_report(device, report);
}

/* Returns a new [account, program], null if the holder is remote, or nullptr if it is too early. */
static json_t *search_local_holder(const struct device_status *device)
{
    struct local_client client;
    if (find_local_client(device->address, device->holder, &client))
        return json_pack("[oo]", json_from_string(client.account),
                         json_from_string(*client.program ? client.program : nullptr));
    return device->held_seconds > 1 ? json_null() : nullptr; /* it has had time to connect */
}

/* The search runs once for each session, and in the supervisor, where no lease waits for it. */
static void identify_local_holders(struct stack_status *status, json_t **cache)
{
    json_auto_t *previous = *cache;
    *cache = json_object();
    double deadline = get_monotonic_seconds() + HOLDER_SEARCH_SECONDS;
    for (size_t i = 0; i < status->device_count; i++) {
        struct device_status *device = &status->devices[i];
        if (!device->holder)
            continue;
        AUTO_FREE char *cache_key =
            format_string("%s %s %lld", device->address, device->holder, device->grant_count);
        json_t *client = json_incref(json_object_get(previous, cache_key));
        if (!client && get_monotonic_seconds() < deadline)
            client = search_local_holder(device);
        if (!client || json_object_set_new_nocheck(*cache, cache_key, client) < 0)
            continue;
        device->account = json_string_value(json_array_get(client, 0));
        device->program = json_string_value(json_array_get(client, 1));
    }
}

static void add_counts(json_t *totals, json_t *counts)
{
    const char *name;
    json_t *count;
    json_object_foreach (counts, name, count) {
        json_int_t total = json_integer_value(json_object_get(totals, name));
        json_object_set_new(totals, name, json_integer(total + json_integer_value(count)));
    }
}

static json_t *encode_environment(const struct stack *stack)
{
    AUTO_STRINGS variables = get_stack_variables(stack);
    json_t *environment = json_object();
    for (size_t i = 0; i < variables.count; i++) {
        const char *variable = variables.items[i];
        size_t name_length = strcspn(variable, "=");
        json_object_setn_new(environment, variable, name_length,
                             json_from_string(variable + name_length + 1));
    }
    return environment;
}

/* Each name is listed once: for the old child, until that has exited. */
static bool is_waiting_successor(const struct child *child)
{
    return child != child->stack->children &&
           string_equal(child->prev->spec->name, child->spec->name);
}

json_t *status_create_document(struct stack *stack, int64_t report_sequence)
{
    const struct child *tracker = stack_find_role(stack, ROLE_TRACKER), *child;
    const struct child_report *tracker_report =
        tracker ? &tracker->process.report : &(struct child_report){};
    json_auto_t *environment = encode_environment(stack), *empty_array = json_array();
    json_auto_t *session_counts = json_object();
    size_t child_count;
    DL_COUNT(stack->children, child, child_count);
    struct status_builder builder = {{
        .name = stack->name,
        .state = stack->should_stop ? "stopping"
                 : stack->is_ready  ? "ready"
                                    : "starting",
        .pid = getpid(),
        .uptime_seconds = get_monotonic_seconds() - stack->start_time,
        .environment = environment,
        .children = check_allocation(calloc(child_count + 1, sizeof(struct child_status))),
        .queues = tracker_report->queues ? tracker_report->queues : empty_array,
        .session_counts = session_counts,
        .history = tracker_report->history,
    }};
    builder.report_sequence = report_sequence;
    if (stack_status_decode_devices(tracker_report->devices, child_count, &builder.status) < 0)
        log_error("invalid report from the tracker: %s", get_error_message());
    add_counts(session_counts, tracker_report->session_counts);
    DL_FOREACH (stack->children, child) {
        if (is_waiting_successor(child))
            continue;
        add_child(&builder, child);
        if (is_server_role(child->spec->role))
            add_own_device(&builder, child, empty_array);
        if (!child->spec->joins_own_tracker)
            add_counts(session_counts, child->process.report.outcome_counts);
    }
    identify_local_holders(&builder.status, &stack->local_holder_cache);
    json_t *document = stack_status_encode(&builder.status);
    stack_status_clear(&builder.status);
    strings_clear(&builder.owned_strings);
    return document;
}
