/* drain, resume, kick and forget: each selects devices, sends a request, and checks the result. */
#include "base/error.h"
#include "cli/stack_request.h"

/* A status request wakes every server, so the polling interval grows. */
enum { FIRST_POLL_MICROSECONDS = 10000, MAX_POLL_MICROSECONDS = 500000 };

struct selection {
    struct strings children;
    json_t *device_ids; /* an array of the tracker's numbers */
};

static void selection_clear(struct selection *selection)
{
    strings_clear(&selection->children);
    json_decref(selection->device_ids);
}

/* A nullptr target matches every server. */
static bool child_matches(const struct child_status *child, const char *target)
{
    if (!string_equal(child->role, "server"))
        return false;
    return !target || string_equal(child->name, target) || string_equal(child->key, target) ||
           skip_prefix(child->name, target) == strrchr(child->name, '.') ||
           (child->host &&
            string_equal(endpoint_format(child->host, (int)child->port).text, target));
}

static bool device_matches(const struct device_status *device, const char *target)
{
    const char *host = strrchr(device->name, '@');
    struct endpoint address;
    return !target || string_equal(device->name, target) || string_equal(device->key, target) ||
           string_equal(device->address, target) || (host && string_equal(host + 1, target)) ||
           (endpoint_parse(device->address, &address) == 0 && string_equal(address.host, target));
}

static bool has_child_in(const struct device_status *device, const struct strings *children)
{
    return device->child && strings_contain(children, device->child);
}

static bool is_selected(const struct device_status *device, const struct selection *selection)
{
    for (size_t i = 0; i < json_array_size(selection->device_ids); i++)
        if (json_integer_value(json_array_get(selection->device_ids, i)) == device->number)
            return true;
    return has_child_in(device, &selection->children);
}

static bool is_in_session(const struct device_status *device)
{
    return device_state_is_held(device->state) || device->holder;
}

/* A drained device is forgotten only by name, or it would return from maintenance undrained. */
static bool can_forget(const struct device_status *device, const char *target)
{
    return device->state == DEVICE_LOST && (target || !device->is_drained_by_tracker);
}

static int select_target(const struct stack_status *status, enum control_kind kind,
                         const char *target, struct selection *selection)
{
    AUTO_STRINGS children = {};
    size_t match_count = 0, selected_count = 0;
    for (size_t i = 0; i < status->child_count; i++)
        if (child_matches(&status->children[i], target))
            strings_add(&children, status->children[i].name);
    for (size_t i = 0; i < status->device_count; i++) {
        const struct device_status *device = &status->devices[i];
        if (!device_matches(device, target) && !has_child_in(device, &children))
            continue;
        match_count++;
        if (kind == CONTROL_FORGET && !can_forget(device, target))
            continue;
        selected_count++;
        if (device->child && !has_child_in(device, &children))
            strings_add(&children, device->child);
        if (device->number >= 0)
            json_array_append_new(selection->device_ids, json_integer(device->number));
    }
    if (kind == CONTROL_FORGET && !target)
        return 0;
    if (match_count + children.count == 0)
        return target ? fail("no device has the name, key, host or address '%s'", target)
                      : fail("the stack knows of no device");
    if (kind == CONTROL_FORGET)
        return selected_count ? 0 : fail("'%s' is not lost, so it cannot be forgotten", target);
    if (kind == CONTROL_KICK && children.count == 0)
        return fail("cannot kick '%s', since this stack did not start its server", target);
    strings_extend(&selection->children, &children);
    return 0;
}

static int check_children(const struct stack_status *status, const struct selection *selection)
{
    for (size_t i = 0; i < status->child_count; i++) {
        const struct child_status *child = &status->children[i];
        if (string_equal(child->role, "tracker") && child->trouble &&
            json_array_size(selection->device_ids))
            return fail("the tracker may not have received the request: %s", child->trouble);
        if (child->is_uncontrollable && strings_contain(&selection->children, child->name))
            return fail("cannot control %s: a command server is controlled through its tracker, "
                        "which must be rpcstack's own",
                        child->name);
    }
    return 0;
}

/* Fails for the first selected device that the request did not affect. */
static int check_result(const struct stack_status *status, enum control_kind kind,
                        const struct selection *selection)
{
    for (size_t i = 0; i < status->device_count; i++) {
        const struct device_status *device = &status->devices[i];
        if (!is_selected(device, selection) || has_child_in(device, &selection->children))
            continue;
        if (kind == CONTROL_FORGET && device->state == DEVICE_LOST)
            return fail("cannot forget %s, since its server still runs and is trying to reach it",
                        device->name);
        if (kind == CONTROL_KICK && is_in_session(device))
            return fail("cannot kick %s, since this stack did not start its server", device->name);
        if (kind == CONTROL_RESUME && device_state_is_drained(device->state))
            return fail("%s was drained by the stack that started it; run resume there",
                        device->name);
    }
    return check_children(status, selection);
}

static bool has_selected_session(const struct stack_status *status,
                                 const struct selection *selection)
{
    for (size_t i = 0; i < status->device_count; i++)
        if (is_in_session(&status->devices[i]) && is_selected(&status->devices[i], selection))
            return true;
    return false;
}

static int wait_for_sessions(const struct settings *flags, const struct selection *selection)
{
    for (useconds_t interval = FIRST_POLL_MICROSECONDS;;
         interval = MIN(2 * interval, MAX_POLL_MICROSECONDS)) {
        AUTO_STACK_STATUS status = {};
        if (request_status(flags, &status) < 0)
            return get_request_exit_status();
        if (!has_selected_session(&status, selection))
            return check_children(&status, selection);
        usleep(interval);
    }
}

static int control_devices(const struct arguments *arguments, enum control_kind kind)
{
    const struct settings *flags = &arguments->flags;
    const struct strings *targets = &arguments->operands;
    __attribute__((cleanup(selection_clear))) struct selection selection = {.device_ids =
                                                                                json_array()};
    AUTO_STACK_STATUS before = {}, after = {};
    if (request_status(flags, &before) < 0)
        return get_request_exit_status();
    for (size_t i = 0; i < MAX(targets->count, 1); i++)
        if (select_target(&before, kind, targets->count ? targets->items[i] : nullptr, &selection) <
            0)
            return -1;
    struct control request = {kind, .selection = {selection.children, selection.device_ids}};
    if (send_stack_request(flags, &request, &after) < 0)
        return get_request_exit_status();
    if (check_result(&after, kind, &selection) < 0)
        return -1;
    return flags->wait ? wait_for_sessions(flags, &selection) : EXIT_SUCCESS;
}

int command_drain(const struct arguments *arguments)
{
    return control_devices(arguments, CONTROL_DRAIN);
}

int command_resume(const struct arguments *arguments)
{
    return control_devices(arguments, CONTROL_RESUME);
}

int command_kick(const struct arguments *arguments)
{
    return control_devices(arguments, CONTROL_KICK);
}

int command_forget(const struct arguments *arguments)
{
    return control_devices(arguments, CONTROL_FORGET);
}
