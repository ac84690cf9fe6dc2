/* The rules for starting, replacing and stopping children. */
#include "supervisor/planner.h"

#include "config/board.h"
#include "config/cpu_allocation.h"
#include "config/lists.h"

#include <utlist.h>

/* Users' commands stop first, so that they exit while the stack is still up. */
enum stop_phase { STOP_COMMANDS, STOP_COMMAND_SERVERS, STOP_OTHERS };

/* What the choice of one child's event needs to know about the others. */
struct children_summary {
    enum stop_phase phase; /* the first in which a child is still running */
    bool has_undesired_running;
};

static enum stop_phase get_stop_phase(const struct child *child)
{
    return child->spec->role == ROLE_COMMAND          ? STOP_COMMANDS
           : child->spec->role == ROLE_COMMAND_SERVER ? STOP_COMMAND_SERVERS
                                                      : STOP_OTHERS;
}

static struct children_summary summarize_children(const struct stack *stack)
{
    struct children_summary summary = {STOP_OTHERS, false};
    const struct child *child;
    DL_FOREACH (stack->children, child)
        if (child_is_running(child)) {
            summary.phase = MIN(summary.phase, get_stop_phase(child));
            summary.has_undesired_running |= !child->is_desired;
        }
    return summary;
}

static bool share_variable(const struct settings *a, const struct settings *b)
{
    AUTO_STRINGS one = {}, other = {};
    parse_assignments(a->env ? a->env : "", &one);
    parse_assignments(b->env ? b->env : "", &other);
    for (size_t i = 0; i < one.count; i++)
        if (strings_contain(&other, one.items[i]))
            return true;
    return false;
}

static bool is_same_text(const char *a, const char *b)
{
    return a && b && string_equal(a, b);
}

/* No setting names a device, so any that could choose one counts. A needless wait is cheap. */
bool may_share_device(const struct child_spec *old, const struct child_spec *replacement)
{
    const struct settings *a = &old->settings, *b = &replacement->settings;
    if (!is_server_role(old->role) || !is_server_role(replacement->role))
        return false;
    if (specs_contend_for_cpus(old, replacement))
        return true;
    /* A section's slots are replaced one by one. */
    if (string_equal(old->group, replacement->group))
        return string_equal(old->name, replacement->name);
    return string_equal(a->key, b->key) || share_variable(a, b) ||
           is_same_text(a->command, b->command) || is_same_text(a->load_library, b->load_library) ||
           is_same_board(a, b);
}

static bool waits_for_predecessor(const struct stack *stack, const struct child *child)
{
    const struct child *old;
    DL_FOREACH (stack->children, old)
        if (!old->is_desired && child_is_running(old) &&
            (string_equal(old->spec->name, child->spec->name) ||
             may_share_device(old->spec, child->spec) ||
             (old->port && old->port == child->port && specs_share_ports(old->spec, child->spec))))
            return true;
    return false;
}

static bool may_start(const struct stack *stack, const struct children_summary *summary,
                      const struct child *child)
{
    if (child->spec->role == ROLE_COMMAND)
        return stack->is_ready;
    if (is_server_role(child->spec->role) && stack->has_orphans) /* orphans may hold the device */
        return false;
    return !summary->has_undesired_running || !waits_for_predecessor(stack, child);
}

static enum child_event choose_event(const struct stack *stack,
                                     const struct children_summary *summary,
                                     const struct child *child)
{
    if (stack->should_stop && child_is_running(child) && get_stop_phase(child) > summary->phase)
        return EVENT_NONE;
    if (stack->should_stop)
        return stack->should_skip_grace ? EVENT_KILL : EVENT_STOP;
    if (!child->is_desired)
        return is_server_role(child->spec->role) ? EVENT_RETIRE : EVENT_STOP;
    return child->state == CHILD_DOWN && may_start(stack, summary, child) ? EVENT_START
                                                                          : EVENT_NONE;
}

void planner_converge(struct stack *stack, void (*apply)(struct child *, enum child_event))
{
    struct children_summary summary = summarize_children(stack);
    struct child *first = stack->children;
    /* Stop in reverse order, so that no server logs the loss of its tracker. */
    bool is_reversed = stack->should_stop;
    for (struct child *child = first && is_reversed ? first->prev : first; child;
         child = !is_reversed     ? child->next
                 : child == first ? nullptr
                                  : child->prev) {
        enum child_event event = choose_event(stack, &summary, child);
        if (child_accepts(child, event))
            apply(child, event);
    }
}

struct start_progress {
    bool has_pending;          /* some child may still become ready, and is waited for */
    bool has_local_pending;    /* and for more than a remote tracker or proxy */
    bool has_server;           /* one of the relevant servers is ready */
    bool has_viable_server;    /* one may still become ready */
    bool has_listening_server; /* one waits only for its tracker */
    const struct child *unready_server;
};

static void count_server(struct start_progress *progress, const struct child *server)
{
    progress->has_server |= server->state == CHILD_READY;
    progress->has_viable_server |= !child_has_failed_to_start(server);
    progress->has_listening_server |= server->state == CHILD_READY || server->process.awaits_peer;
    if (!progress->unready_server && server->state != CHILD_READY)
        progress->unready_server = server;
}

enum start_result planner_evaluate_start(const struct stack *stack,
                                         const struct child **failed_child)
{
    const struct child *first_server = stack_find_role(stack, ROLE_SERVER), *child;
    bool has_timed_out = stack->is_start_overdue && stack->fails_on_start_timeout;
    struct start_progress progress = {};
    DL_FOREACH (stack->children, child) {
        enum role_id role = child->spec->role;
        if (!child->is_desired || role == ROLE_COMMAND)
            continue;
        /* run's program gets the first server's key, so only servers with that key count. */
        if (first_server && is_server_role(role) &&
            (!stack->request->command ||
             string_equal(child->spec->settings.key, first_server->spec->settings.key)))
            count_server(&progress, child);
        if (child->state == CHILD_READY)
            continue;
        bool is_essential = !first_server || role == ROLE_TRACKER || role == ROLE_VARS;
        if (is_essential && (child_has_failed_to_start(child) || has_timed_out)) {
            *failed_child = child;
            return START_FAILED;
        }
        bool is_awaited =
            is_essential || (child->consecutive_exit_count == 0 && !stack->is_start_overdue);
        progress.has_pending |= is_awaited;
        progress.has_local_pending |= is_awaited && !child->process.awaits_peer;
    }
    if (first_server && !progress.has_server && (!progress.has_viable_server || has_timed_out)) {
        *failed_child = progress.unready_server;
        return START_FAILED;
    }
    if (!progress.has_pending && (progress.has_server || !first_server))
        return START_READY;
    return !progress.has_local_pending && progress.has_listening_server ? START_LISTENING
                                                                        : START_PENDING;
}
