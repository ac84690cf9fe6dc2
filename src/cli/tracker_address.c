/* Takes a tracker's address from the flags, the environment or a running stack. */
#include "cli/tracker_address.h"

#include "base/error.h"
#include "base/text.h"
#include "cli/stack_request.h"
#include "config/roles.h"

#define HOST_VARIABLE "TVM_TRACKER_HOST"
#define PORT_VARIABLE "TVM_TRACKER_PORT"

/* Fills in what is missing. An empty variable counts as unset. */
static int complete_from_environment(struct endpoint *tracker)
{
    const char *host = getenv(HOST_VARIABLE), *port = getenv(PORT_VARIABLE);
    long long number = tracker->port;
    if (!*tracker->host && host && *host && endpoint_parse(host, tracker) < 0)
        return fail(HOST_VARIABLE ": %s", get_error_message());
    if (!number && port && *port && parse_integer(port, 1, UINT16_MAX, &number) < 0)
        return fail(PORT_VARIABLE ": %s", get_error_message());
    tracker->port = (int)number;
    return 0;
}

int get_inherited_tracker(struct endpoint *tracker)
{
    if (complete_from_environment(tracker) < 0)
        return -1;
    if (!*tracker->host == !tracker->port)
        return 0;
    return fail(
        "%s is not set, but %s is; set both to use that tracker, or neither to start a new one",
        tracker->port ? HOST_VARIABLE : PORT_VARIABLE,
        tracker->port ? PORT_VARIABLE : HOST_VARIABLE);
}

static int get_stack_tracker(const struct settings *flags, struct endpoint *tracker)
{
    AUTO_STACK_STATUS status = {};
    const char *host, *port;
    if (request_status(flags, &status) < 0)
        return -1;
    if (json_unpack(status.environment, "{ss ss}", HOST_VARIABLE, &host, PORT_VARIABLE, &port) < 0)
        return fail("the stack named %s has no tracker", get_stack_name(flags));
    AUTO_FREE char *address = format_string("[%s]:%s", host, port);
    return endpoint_parse(address, tracker);
}

int select_tracker(const struct settings *flags, struct endpoint *tracker)
{
    if (*flags->tracker.host && (*flags->host.host || flags->port))
        return fail("--tracker cannot be combined with --host or --port");
    *tracker = *flags->tracker.host ? flags->tracker : flags->host;
    if (flags->port)
        tracker->port = (int)flags->port;
    if (flags->name && *flags->name)
        return *tracker->host || tracker->port
                   ? fail("--name and an address both select a tracker; give only one")
                   : get_stack_tracker(flags, tracker);
    if (complete_from_environment(tracker) < 0)
        return -1;
    if (!*tracker->host && !tracker->port && get_stack_tracker(flags, tracker) == 0)
        return 0;
    if (!*tracker->host)
        strcpy(tracker->host, LOOPBACK);
    if (!tracker->port)
        tracker->port = role_kinds[ROLE_TRACKER].port;
    return 0;
}

const char *select_key(const struct settings *flags)
{
    const char *key = flags->key || flags->name ? flags->key : getenv("TVM_TRACKER_KEY");
    return key && *key ? key : nullptr;
}
