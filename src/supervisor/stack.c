/* Finds a stack's children, and changes the stack's desired state. */
#include "supervisor/stack.h"

#include "base/error.h"

#include <utlist.h>

void stack_schedule_convergence(struct stack *stack)
{
    ev_feed_event(event_loop, &stack->convergence, EV_CUSTOM);
}

void stack_stop(struct stack *stack)
{
    stack->should_stop = true;
    stack_schedule_convergence(stack);
}

void stack_fail(struct stack *stack)
{
    if (!stack->error)
        stack->error = copy_string(get_error_message());
    stack_stop(stack);
}

struct child *stack_find_role(const struct stack *stack, enum role_id role)
{
    struct child *child;
    DL_FOREACH (stack->children, child)
        if (child->is_desired && (child->spec->role == role ||
                                  (role == ROLE_SERVER && is_server_role(child->spec->role))))
            break;
    return child;
}

struct child *stack_find_name(const struct stack *stack, const char *name)
{
    struct child *child;
    DL_FOREACH (stack->children, child)
        if (child->is_desired && string_equal(child->spec->name, name))
            break;
    return child;
}

bool stack_runs_commands(const struct stack *stack)
{
    const struct child *child;
    DL_FOREACH (stack->children, child)
        if (child->spec->role == ROLE_COMMAND && child_is_running(child))
            return true;
    return false;
}

double stack_get_stop_timeout(const struct stack *stack, enum role_id role)
{
    const struct settings *settings = &stack->settings;
    /* These roles time the user's command and stop command themselves; this is an upper bound. */
    if (role == ROLE_COMMAND || role == ROLE_COMMAND_SERVER)
        return 2 * (settings->grace + settings->join_timeout) + 1;
    return settings->join_timeout;
}
