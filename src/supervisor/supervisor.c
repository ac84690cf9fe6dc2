/* The loop: an event changes the desired or the current state, and the stack then converges. */
#include "supervisor/supervisor.h"

#include "base/error.h"
#include "base/log.h"
#include "os/process.h"
#include "roles/role.h"
#include "supervisor/check.h"
#include "supervisor/control_socket.h"
#include "supervisor/lifecycle.h"
#include "supervisor/orphans.h"
#include "supervisor/planner.h"
#include "supervisor/reload.h"
#include "supervisor/signals.h"
#include "supervisor/startup.h"
#include "supervisor/status_poll.h"
#include "supervisor/systemd.h"

#include <math.h>
#include <stdio.h>
#include <utlist.h>

static struct stack stack;
static ev_timer tick_timer, kill_timer;
static const char *stop_error; /* why a stop was incomplete, or nullptr */

static void send_systemd_status()
{
    static char last_sent[64];
    size_t ready_count = 0, desired_count = 0;
    const struct child *child;
    DL_FOREACH (stack.children, child)
        if (child->is_desired && child->spec->role != ROLE_COMMAND) {
            desired_count++;
            ready_count += child->state == CHILD_READY;
        }
    char state[sizeof last_sent] = "STOPPING=1";
    if (!stack.should_stop)
        snprintf(state, sizeof state, "STATUS=%zu of %zu children ready", ready_count,
                 desired_count);
    if (!string_equal(state, last_sent))
        systemd_notify(memcpy(last_sent, state, sizeof last_sent));
}

static void on_kill_timeout(struct ev_loop *, ev_timer *, int)
{
    stop_error = "an orphaned process has not exited after KILL, and is left running";
    log_error("%s", stop_error);
    loop_finish(0);
}

static void finish_after_orphans()
{
    orphans_kill();
    if (!stack.has_orphans)
        loop_finish(0);
    else if (!ev_is_active(&kill_timer))
        timer_arm(&kill_timer, KILL_TIMEOUT_SECONDS);
}

static void converge_stack(struct ev_loop *, ev_idle *, int)
{
    if (stack.has_orphans)
        orphans_kill();
    startup_advance(&stack);
    planner_converge(&stack, lifecycle_apply);
    struct child *child, *next;
    DL_FOREACH_SAFE (stack.children, child, next)
        if (child->state == CHILD_ENDED)
            lifecycle_remove(child);
        else
            lifecycle_send_drain_state(child);
    send_systemd_status();
    status_polls_advance(&stack);
    if (stack.should_stop && !stack.children)
        finish_after_orphans();
}

static void on_child_exit(pid_t pid, int wait_status)
{
    struct child *child;
    DL_SEARCH_SCALAR(stack.children, child, process.pid, pid);
    if (child)
        lifecycle_handle_exit(child, wait_status);
    stack_schedule_convergence(&stack);
}

static void on_tick(struct ev_loop *, ev_timer *timer, int)
{
    double limit = stack.settings.hang_timeout;
    struct child *child;
    DL_FOREACH (stack.children, child)
        if (limit > 0)
            lifecycle_check_heartbeat(child, (unsigned)MIN(ceil(limit / timer->repeat), INT_MAX));
    control_socket_repair();
    control_socket_extend_stop_timeout();
    if (stack.should_stop) /* a shard's save has no time limit; every other wait has one */
        systemd_notify("EXTEND_TIMEOUT_USEC=30000000");
}

static void run_loop()
{
    double limit = stack.settings.hang_timeout, interval = limit > 0 ? MIN(limit / 4, 1) : 1;
    ev_timer_init(&tick_timer, on_tick, interval, interval);
    ev_timer_start(event_loop, &tick_timer);
    ev_init(&kill_timer, on_kill_timeout);
    startup_begin(&stack);
    orphans_open(&stack);
    ev_invoke_pending(event_loop); /* the children start first, and the sweep overlaps with that */
    orphans_sweep_directories();
    loop_run();
}

int supervisor_run(const struct plan_request *request, struct plan *plan,
                   const struct supervisor_options *options)
{
    stack = (struct stack){.request = request,
                           .name = options->name,
                           .log_file = options->log_file,
                           .original_stderr = options->original_stderr,
                           .open_files = set_open_file_limit(INT32_MAX), /* two for each child */
                           .start_time = get_monotonic_seconds()};
    ev_idle_init(&stack.convergence, converge_stack);
    settings_load(&stack.settings, &plan->settings.raw);
    role_open_log("supervisor", &stack.settings);
    block_write_signals();
    for (size_t i = 0; i < plan->warnings.count; i++)
        log_warning("%s", plan->warnings.items[i]);
    if (check_reachability(plan) < 0)
        log_warning("%s", get_error_message());
    if (signals_watch(&stack, on_child_exit) < 0 || control_socket_open(&stack) < 0)
        return -1;
    if (adopt_plan(&stack, plan, systemd_open()) == 0)
        run_loop();
    else
        stack_fail(&stack);
    control_socket_close(stop_error ? stop_error : stack.is_ready ? stack.error : nullptr);
    return stack.error ? fail("%s", stack.error) : stack.exit_status;
}
