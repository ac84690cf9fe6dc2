/* The effects of each state, and the messages and exits that lead to the next. */
#include "supervisor/lifecycle.h"

#include "base/error.h"
#include "base/log.h"
#include "supervisor/launch.h"
#include "supervisor/orphans.h"
#include "supervisor/planner.h"
#include "supervisor/startup.h"
#include "supervisor/status_poll.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <utlist.h>

static void set_child_error(struct child *child, const char *text)
{
    free(child->error);
    child->error = text ? copy_string(text) : nullptr;
}

static void store_report(struct child *child, json_t *document)
{
    struct child_report report;
    if (child_report_decode(document, &report) < 0) {
        log_error("invalid report from %s: %s", child->spec->name, get_error_message());
        return;
    }
    json_decref(child->process.report.document);
    child->process.report = report;
}

static void on_message(struct channel *channel, const struct control *message)
{
    struct child *child = CONTAINER_OF(channel, struct child, process.channel);
    struct process *process = &child->process;
    process->silent_ticks = 0;
    switch (message->kind) {
    case CONTROL_READY:
        process->has_been_ready = true;
        if (process->pid) /* a message read after the process was reaped is stale */
            lifecycle_apply(child, EVENT_READY);
        break;
    case CONTROL_ERROR:
        set_child_error(child, message->error);
        process->has_reported_error = true;
        break;
    case CONTROL_START_PHASE:
        snprintf(process->start_phase, sizeof process->start_phase, "%s", message->start_phase);
        break;
    case CONTROL_START_DELAY:
        startup_extend_timeout(child->stack);
        return;
    case CONTROL_ADDRESS:
        snprintf(child->host.text, sizeof child->host.text, "%s", message->address.host);
        child->port = (int)message->address.port;
        break;
    case CONTROL_REPORT:
        store_report(child, message->report.document);
        process->reported_sequence = message->report.sequence;
        process->is_report_pending = false;
        break;
    case CONTROL_STATUS_REQUEST:
        status_poll_start(child->stack, channel, false);
        break;
    case CONTROL_HEARTBEAT:
        return;
    default:
        child->held_data |= message->kind == CONTROL_HOLDS_DATA;
        process->awaits_peer |= message->kind == CONTROL_AWAITS_PEER;
        process->is_in_session |= message->kind == CONTROL_IN_SESSION;
        process->is_report_pending |= message->kind == CONTROL_REPORT_PENDING;
    }
    stack_schedule_convergence(child->stack);
}

static void on_timeout(struct ev_loop *, ev_timer *timer, int)
{
    struct child *child = CONTAINER_OF(timer, struct child, timer);
    if (child->state == CHILD_KILLED) {
        log_error("%s (pid %d) has not exited after KILL", child->spec->name, child->process.pid);
        orphans_record_unclean_exit(child);
    }
    lifecycle_apply(child, EVENT_TIMEOUT);
}

static void start_timer(struct child *child, double seconds)
{
    ev_init(&child->timer, on_timeout);
    timer_arm(&child->timer, seconds);
}

static void start_process(struct child *child)
{
    int channel;
    pid_t pid = launch_child(child, &channel);
    if (pid > 0) {
        child->process.pid = pid;
        child->process.is_drained = child->should_drain;
        channel_open(&child->process.channel, channel, on_message, nullptr);
        return;
    }
    set_child_error(child, get_error_message());
    if (child->spec->role == ROLE_COMMAND)
        stack_fail(child->stack);
    lifecycle_apply(child, EVENT_EXIT);
}

/* Such a shard has no stop timeout while it sends heartbeats; only hang_timeout applies. */
static bool saves_at_stop(const struct child *child)
{
    const char *directory = child->spec->settings.checkpoint_dir;
    return child->spec->role == ROLE_VARS && !(directory && string_equal(directory, "none")) &&
           child->process.has_been_ready;
}

/* If so, startup_advance() reports the child's error, and there is no restart. */
static bool fails_stack_start(const struct child *child)
{
    const struct child *failed_child;
    return !child->stack->is_ready && child_has_failed_to_start(child) &&
           planner_evaluate_start(child->stack, &failed_child) == START_FAILED &&
           failed_child == child;
}

static void enter_state(struct child *child)
{
    pid_t pid = child->process.pid;
    switch (child->state) {
    case CHILD_STARTING:
        start_process(child);
        break;
    case CHILD_READY:
        set_child_error(child, nullptr);
        break;
    case CHILD_BACKOFF:
        if (!fails_stack_start(child))
            log_error("%s: %s; restarting in %g s", child->spec->name, child->error,
                      child_get_restart_delay(child));
        start_timer(child, child_get_restart_delay(child));
        break;
    case CHILD_RETIRING:
        channel_send(&child->process.channel, &(struct control){CONTROL_RETIRE});
        break;
    case CHILD_STOPPING:
        /* A stopped process does not act on TERM. A late CONT would hang its leak checker. */
        kill(pid, SIGCONT);
        kill(pid, SIGTERM);
        if (!saves_at_stop(child))
            start_timer(child, stack_get_stop_timeout(child->stack, child->spec->role));
        break;
    case CHILD_KILLED:
        kill(pid, SIGKILL);
        start_timer(child, KILL_TIMEOUT_SECONDS);
        break;
    default:
        break;
    }
}

void lifecycle_apply(struct child *child, enum child_event event)
{
    if (!child_advance(child, event))
        return;
    ev_timer_stop(event_loop, &child->timer);
    enter_state(child);
    stack_schedule_convergence(child->stack);
}

static void finish_command(struct child *child, int wait_status)
{
    struct stack *stack = child->stack;
    lifecycle_apply(child, EVENT_FINISH);
    if (stack->exit_status == 0) {
        stack->exit_status = get_shell_status(wait_status);
        if (stack->exit_status != 0 && stack_runs_commands(stack) && !stack->should_stop)
            log_error("%s ended with status %d; stopping the others", child->spec->name,
                      stack->exit_status);
    }
    if (stack->exit_status != 0 || !stack_runs_commands(stack))
        stack_stop(stack);
}

static void reset_process(struct child *child)
{
    status_polls_cancel(&child->process.channel);
    channel_close(&child->process.channel);
    child_reset_process(child);
}

void lifecycle_handle_exit(struct child *child, int wait_status)
{
    pid_t pid = child->process.pid;
    child->process.pid = 0;
    channel_finish(&child->process.channel);
    if (!child->process.has_reported_error) {
        AUTO_FREE char *reason = describe_exit(wait_status),
                       *error = format_string("pid %d %s", pid, reason);
        set_child_error(child, error);
    }
    if (wait_status != 0 && saves_at_stop(child) && child->state >= CHILD_STOPPING) {
        set_error("%s has not saved its variables: %s", child->spec->name, child->error);
        if (child->stack->should_stop)
            stack_fail(child->stack);
        else
            log_error("%s", get_error_message());
    }
    reset_process(child);
    child->exited_fatally = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == EX_CONFIG;
    if (wait_status != 0)
        orphans_record_unclean_exit(child);
    if (child->spec->role == ROLE_COMMAND)
        finish_command(child, wait_status);
    else
        lifecycle_apply(child, EVENT_EXIT);
}

/* Counts ticks, not elapsed time, so that resuming from suspend does not kill every child. */
void lifecycle_check_heartbeat(struct child *child, unsigned max_silent_ticks)
{
    struct process *process = &child->process;
    if (!process->pid)
        return;
    if (process->silent_ticks++ == 0)
        channel_send(&process->channel, &(struct control){CONTROL_PING});
    if (process->silent_ticks == max_silent_ticks + 1) {
        log_error("%s (pid %d) hangs: it has not answered for %g s; killing it", child->spec->name,
                  process->pid, child->stack->settings.hang_timeout);
        kill(process->pid, SIGKILL);
    }
}

void lifecycle_send_drain_state(struct child *child)
{
    struct process *process = &child->process;
    if (!child->is_desired || !process->pid || process->is_drained == child->should_drain)
        return;
    process->is_drained = child->should_drain;
    channel_send(&process->channel,
                 &(struct control){process->is_drained ? CONTROL_DRAIN : CONTROL_RESUME});
}

void lifecycle_remove(struct child *child)
{
    reset_process(child);
    DL_DELETE(child->stack->children, child);
    child_free(child);
}
