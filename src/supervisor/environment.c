/* The addresses that are printed, and that each command gets. */
#include "supervisor/environment.h"

#include "base/error.h"

#include <utlist.h>

static void set_address(struct strings *variables, const char *prefix, const char *host, int port)
{
    strings_set_variable(variables, "%s_HOST=%s", prefix, host);
    strings_set_variable(variables, "%s_PORT=%d", prefix, port);
}

/* The tracker that a server registers with or, given nullptr, the stack's. */
static struct strings get_tracker_variables(const struct stack *stack, const struct child *server)
{
    const struct child *own = stack_find_role(stack, ROLE_TRACKER);
    const struct settings *settings = server ? &server->spec->settings : &stack->settings;
    struct strings variables = {};
    if (*settings->tracker.host)
        set_address(&variables, "TVM_TRACKER", settings->tracker.host, settings->tracker.port);
    else if (own)
        set_address(&variables, "TVM_TRACKER", own->host.text, own->port);
    if (settings->key)
        strings_set_variable(&variables, "TVM_TRACKER_KEY=%s", settings->key);
    return variables;
}

static void add_shards(const struct stack *stack, struct strings *variables)
{
    const struct child *child;
    DL_FOREACH (stack->children, child) {
        if (child->spec->role != ROLE_VARS || !child->is_desired)
            continue;
        const char *earlier = strings_get_variable(variables, "RPCSTACK_VARS");
        strings_set_variable(variables, "RPCSTACK_VARS=%s%s%s", earlier ? earlier : "",
                             earlier ? "," : "",
                             endpoint_format(child->host.text, child->port).text);
    }
}

static void add_roles(const struct stack *stack, struct strings *variables)
{
    static const struct {
        enum role_id role;
        const char *prefix;
    } listeners[] = {{ROLE_TRACKER, "TVM_TRACKER"},
                     {ROLE_SERVER, "RPCSTACK_SERVER"},
                     {ROLE_PROXY, "RPCSTACK_PROXY"},
                     {ROLE_GATEWAY, "RPCSTACK_WEBSOCKET"}};
    for (size_t i = 0; i < COUNT(listeners); i++) {
        const struct child *child = stack_find_role(stack, listeners[i].role);
        if (child)
            set_address(variables, listeners[i].prefix, child->host.text, child->port);
    }
}

struct strings get_stack_variables(const struct stack *stack)
{
    struct strings variables = {};
    if (!stack->request->is_single_role)
        variables = get_tracker_variables(stack, stack_find_role(stack, ROLE_SERVER));
    /* `up` prints all three lines even for a tracker without servers of its own. */
    if (!stack->request->command && variables.count == 2)
        strings_set_variable(&variables, "TVM_TRACKER_KEY=");
    if (!strings_get_variable(&variables, "TVM_TRACKER_HOST"))
        add_roles(stack, &variables);
    add_shards(stack, &variables);
    return variables;
}

int check_printable_variable(const char *name, const char *value)
{
    const char *special = strpbrk(value, "$`\\\"';&|<>()~");
    if (!special)
        return 0;
    return fail("cannot print %s=%s: a shell that sources the line would interpret the %c; choose "
                "another key, or pass it to a program with `rpcstack run`",
                name, value, *special);
}

struct strings get_command_variables(const struct child *child)
{
    const struct stack *stack = child->stack;
    if (child->spec->role == ROLE_COMMAND) {
        struct strings variables = get_stack_variables(stack);
        if (stack->settings.ranks) {
            static char launch_id[17];
            if (!*launch_id)
                generate_random_hex(launch_id, sizeof launch_id);
            strings_set_variable(&variables, "RPCSTACK_LAUNCH_ID=%s", launch_id);
            strings_set_variable(&variables, "RPCSTACK_RANK=%d", child->spec->rank);
            strings_set_variable(&variables, "RPCSTACK_RANKS=%lld", stack->settings.ranks);
        }
        return variables;
    }
    struct strings variables = get_tracker_variables(stack, child);
    const char *host = child->spec->settings.host.host;
    set_address(&variables, "RPCSTACK", *host ? host : child->host.text, child->port);
    strings_set_variable(&variables, "RPCSTACK_PORT_END=%d", child->port + 1);
    return variables;
}
