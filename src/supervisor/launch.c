/* What each role runs, and the setup that it receives. */
#include "supervisor/launch.h"

#include "config/board.h"
#include "config/lists.h"
#include "protocol/control/setup.h"
#include "roles/command/command.h"
#include "roles/proxy/proxy.h"
#include "roles/server/server.h"
#include "roles/tracker/tracker.h"
#include "roles/web/web.h"
#include "session/worker/worker.h"
#include "supervisor/environment.h"
#include "supervisor/listeners.h"
#include "vars/server/role.h"

#include <signal.h>
#include <utlist.h>

static const struct entry *const entries[ROLE_COUNT] = {
    [ROLE_TRACKER] = &tracker_entry,
    [ROLE_PROXY] = &proxy_entry,
    [ROLE_GATEWAY] = &gateway_entry,
    [ROLE_SERVER] = &server_entry,
    [ROLE_COMMAND_SERVER] = &command_server_entry,
    [ROLE_VARS] = &vars_entry,
    [ROLE_WEB] = &web_entry,
    [ROLE_COMMAND] = &command_entry,
};

const struct entry *entry_find(const char *name)
{
    for (size_t i = 0; i < COUNT(entries); i++)
        if (string_equal(entries[i]->name, name))
            return entries[i];
    return string_equal(worker_entry.name, name) ? &worker_entry : nullptr;
}

static bool shares_key(const struct child *child)
{
    const struct child *other;
    DL_FOREACH (child->stack->children, other)
        if (other != child && is_server_role(other->spec->role) &&
            string_equal(other->spec->settings.key, child->spec->settings.key))
            return true;
    return false;
}

static struct label get_role_address(const struct stack *stack, enum role_id role)
{
    const struct child *child = stack_find_role(stack, role);
    return endpoint_format(child->host.text, child->port);
}

static struct setup create_setup(const struct child *child)
{
    const struct stack *stack = child->stack;
    const struct child_spec *spec = child->spec;
    struct setup setup = {
        .name = copy_string(spec->name),
        .open_files = stack->open_files,
        .port = child->port,
        .drained = child->should_drain,
        .reserved_ports = binds_own_port(spec) ? get_reserved_ports(child) : nullptr,
        .held_data = child->held_data,
        .grace = stack->settings.grace,
        .join_timeout = stack->settings.join_timeout,
        .shares_key = spec->role == ROLE_COMMAND_SERVER && shares_key(child),
    };
    raw_settings_overlay(&setup.settings.raw, &spec->settings.raw, ANY_SCOPE);
    if (spec->joins_own_tracker)
        raw_settings_set(&setup.settings.raw, "tracker",
                         get_role_address(stack, ROLE_TRACKER).text);
    if (spec->role == ROLE_GATEWAY)
        endpoint_parse(get_role_address(stack, ROLE_PROXY).text, &setup.proxy);
    if (spec->role == ROLE_COMMAND)
        strings_extend(&setup.argv, stack->request->command);
    if (spec->role == ROLE_COMMAND || spec->role == ROLE_COMMAND_SERVER)
        setup.variables = get_command_variables(child);
    return setup;
}

/* environ with the `env` setting applied, or empty. LD_LIBRARY_PATH takes effect only by exec. */
static struct strings build_environment(const char *assignments)
{
    struct strings environment = {};
    if (!assignments)
        return environment;
    for (char **variable = environ; *variable; variable++)
        strings_add(&environment, *variable);
    parse_assignments(assignments, &environment);
    return environment;
}

pid_t launch_child(struct child *child, int *channel)
{
    const struct child_spec *spec = child->spec;
    if (spec->role == ROLE_COMMAND_SERVER)
        close_fd(&child->listener); /* it only held the port for the command */
    AUTO_STRINGS environment =
        build_environment(has_board(&spec->settings) ? nullptr : spec->settings.env);
    enum launch mode = spec->role == ROLE_COMMAND ? LAUNCH_FOREGROUND
                       : spec->settings.no_fork   ? LAUNCH_EXEC
                                                  : LAUNCH_FORK;
    pid_t pid = spawn_entry(entries[spec->role], mode, environment.items, STDERR_FILENO, channel);
    if (pid < 0)
        return -1;
    struct setup setup = create_setup(child);
    if (setup_send(*channel, &setup,
                   spec->role == ROLE_COMMAND ? child->stack->original_stderr : child->listener) <
        0)
        kill(pid, SIGKILL); /* handled like any other exit */
    setup_clear(&setup);
    return pid;
}
