/* Compares a plan with the running children. It starts and stops nothing; the planner does. */
#include "supervisor/reload.h"

#include "base/error.h"
#include "base/log.h"
#include "config/board.h"
#include "roles/role.h"
#include "supervisor/check.h"
#include "supervisor/lifecycle.h"
#include "supervisor/listeners.h"
#include "supervisor/planner.h"
#include "supervisor/systemd.h"

#include <utlist.h>

static bool is_unchanged(const struct child *child, const struct plan *plan)
{
    const struct child_spec *spec = spec_find(plan->children, child->spec->name);
    return child->spec->role == ROLE_COMMAND || (spec && spec_equal(spec, child->spec));
}

/* Other children hold these addresses, and a shard's memory is the only copy of its data. */
static int check_restart_not_required(const struct stack *stack, const struct plan *plan)
{
    bool plans_tracker = plan->children && plan->children->role == ROLE_TRACKER;
    if (plans_tracker != (stack_find_role(stack, ROLE_TRACKER) != nullptr))
        return fail("adding or removing the tracker takes a restart");
    const struct child *child;
    DL_FOREACH (stack->children, child) {
        const struct child_spec *old = child->spec, *spec = spec_find(plan->children, old->name);
        if (!child->is_desired || is_unchanged(child, plan))
            continue;
        if (spec && (old->role == ROLE_TRACKER || old->role == ROLE_PROXY) &&
            !has_same_listen_address(old, spec))
            return fail("moving the %s takes a restart", old->name);
        if (child->held_data)
            return fail("%s %s would lose its variables, so it takes a restart",
                        spec ? "changing" : "removing or renaming", old->name);
    }
    return 0;
}

static struct child *find_last_child(const struct stack *stack, const char *name)
{
    struct child *child, *last = nullptr;
    DL_FOREACH (stack->children, child)
        if (string_equal(child->spec->name, name))
            last = child;
    return last;
}

/* A successor directly follows its predecessor in the list, and has no port yet. */
static void add_candidate(struct stack *stack, struct plan *plan, struct child_spec *spec)
{
    struct child *child = child_new(spec), *old = find_last_child(stack, spec->name);
    DL_DELETE(plan->children, spec);
    child->stack = stack;
    child->is_new = true;
    child->should_drain = old && old->should_drain && is_server_role(spec->role);
    if (old)
        DL_APPEND_ELEM(stack->children, old, child);
    else
        DL_APPEND(stack->children, child);
}

static bool is_port_inherited(const struct child *old)
{
    const struct child *child;
    DL_FOREACH (old->stack->children, child)
        if (child->is_desired && child->port == old->port &&
            specs_share_ports(child->spec, old->spec))
            return true;
    return false;
}

/* The port of the child that it replaces, under the same name or another; or else a new one. */
static int assign_port(struct child *child, int *tracker_listener)
{
    const struct child_spec *spec = child->spec;
    const struct child *old;
    DL_FOREACH (child->stack->children, old) {
        if (old->is_desired || !old->port)
            continue;
        bool is_renamed = !stack_find_name(child->stack, old->spec->name) &&
                          old->spec->role == spec->role &&
                          (spec_has_fixed_port(spec) || may_share_device(old->spec, spec));
        if ((is_renamed || string_equal(old->spec->name, spec->name)) && !is_port_inherited(old) &&
            listeners_inherit(child, old))
            return 0;
    }
    return listeners_bind(child, spec->role == ROLE_TRACKER ? take_fd(tracker_listener) : -1);
}

static void commit_changes(struct stack *stack, bool should_log)
{
    struct child *child;
    DL_FOREACH (stack->children, child) {
        const char *name = child->spec->name;
        if (should_log && child->is_dropped)
            log_info("%s is %s", name, stack_find_name(stack, name) ? "changed" : "removed");
        else if (should_log && child->is_new &&
                 (child == stack->children || !string_equal(child->prev->spec->name, name)))
            log_info("%s is added", name);
        child->is_new = child->is_dropped = false;
    }
}

static void roll_back_changes(struct stack *stack)
{
    struct child *child, *next;
    DL_FOREACH_SAFE (stack->children, child, next) {
        child->is_desired |= child->is_dropped;
        child->is_dropped = false;
        if (child->is_new)
            lifecycle_remove(child);
    }
}

int adopt_plan(struct stack *stack, struct plan *plan, int tracker_listener)
{
    AUTO_CLOSE int listener = tracker_listener;
    bool is_first = !stack->is_listening;
    struct child *child;
    DL_FOREACH (stack->children, child) {
        /* A failed child is replaced, since the reload may follow a fix of the cause. */
        bool has_failed =
            child->failed_start_count > 0 && !child->held_data && !child_is_running(child);
        child->is_dropped = child->is_desired && (has_failed || !is_unchanged(child, plan));
        child->is_desired &= !child->is_dropped;
    }
    struct child_spec *spec, *next;
    DL_FOREACH_SAFE (plan->children, spec, next)
        if (is_first || (spec->role != ROLE_COMMAND && !stack_find_name(stack, spec->name)))
            add_candidate(stack, plan, spec);
    DL_FOREACH (stack->children, child)
        if (child->is_new && assign_port(child, &listener) < 0) {
            roll_back_changes(stack);
            return -1;
        }
    commit_changes(stack, !is_first);
    settings_clear(&stack->settings);
    settings_load(&stack->settings, &plan->settings.raw);
    stack_schedule_convergence(stack);
    return 0;
}

void reopen_log(struct stack *stack)
{
    if (!stack->log_file)
        return;
    if (log_open_file(stack->log_file) < 0) {
        log_error("%s; keeping the previous log file", get_error_message());
        return;
    }
    struct child *child;
    DL_FOREACH (stack->children, child)
        if (child->spec->role != ROLE_COMMAND)
            channel_send(&child->process.channel,
                         &(struct control){CONTROL_REOPEN_LOG, .log_file = stack->log_file});
}

/* The supervisor applies these settings only when it starts. */
static int check_startup_settings(const struct stack *stack, const struct plan *plan)
{
    static const char *const names[] = {"name", "log-file", "parent", "detach"};
    for (size_t i = 0; i < COUNT(names); i++) {
        const char *old_text = raw_settings_get(&stack->settings.raw, names[i]);
        const char *new_text = raw_settings_get(&plan->settings.raw, names[i]);
        if (!string_equal(old_text ? old_text : "", new_text ? new_text : ""))
            return fail("changing %s takes a restart", names[i]);
    }
    return 0;
}

/* Whether the running server of this name has default CPUs that `spec` could keep. */
static bool can_keep_cpus(const struct stack *stack, const struct child_spec *spec)
{
    const struct child *child = stack_find_name(stack, spec->name);
    if (!child || child->spec->cpu_source != spec->cpu_source ||
        has_board(&child->spec->settings) != has_board(&spec->settings))
        return false;
    if (spec->cpu_source != CPUS_BY_DEFAULT)
        return spec_equal(spec, child->spec);
    return child->spec->has_exclusive_cpus &&
           (!has_board(&spec->settings) || is_same_board(&spec->settings, &child->spec->settings));
}

/*
 * If a reload only removes whole sections, the other servers keep their default CPUs. With larger
 * shares they would be unavailable until the removed servers had finished their sessions.
 */
static void keep_default_cpus(const struct stack *stack, struct plan *plan)
{
    struct child_spec *spec;
    DL_FOREACH (plan->children, spec)
        if (is_server_role(spec->role) && !can_keep_cpus(stack, spec))
            return;
    const struct child *child;
    DL_FOREACH (stack->children, child) {
        AUTO_FREE char *first_slot = format_string("%s.0", child->spec->group);
        if (child->is_desired && !spec_find(plan->children, child->spec->name) &&
            spec_find(plan->children, first_slot))
            return;
    }
    DL_FOREACH (plan->children, spec)
        if (is_server_role(spec->role))
            settings_replace(&spec->settings, "cpus",
                             stack_find_name(stack, spec->name)->spec->settings.cpus);
}

static int apply_file(struct stack *stack)
{
    if (!stack->is_listening || stack->should_stop)
        return fail("the stack is %s", stack->should_stop ? "stopping" : "not ready");
    AUTO_PLAN plan = {};
    if (plan_make(stack->request, &plan) < 0 || check_plan(&plan) < 0 ||
        check_startup_settings(stack, &plan) < 0 || check_restart_not_required(stack, &plan) < 0)
        return -1;
    keep_default_cpus(stack, &plan);
    if (check_reachability(&plan) < 0)
        log_warning("%s", get_error_message());
    if (adopt_plan(stack, &plan, -1) < 0)
        return -1;
    role_open_log("supervisor", &stack->settings);
    log_info("reloaded %s", stack->settings.config);
    systemd_notify("RELOADING=1");
    systemd_notify("READY=1");
    return 0;
}

int reload_stack(struct stack *stack)
{
    reopen_log(stack);
    if (stack->settings.config && apply_file(stack) < 0)
        set_error("%s; nothing was changed", get_error_message());
    else if (!stack->settings.config && !stack->log_file)
        set_error("this stack has neither --config nor a log file, so there is nothing to reload");
    else
        return 0;
    log_error("%s", get_error_message());
    return -1;
}
