/* The pending status requests, and their timeouts. */
#include "supervisor/status_poll.h"

#include "supervisor/status.h"

#include <utlist.h>

constexpr double REPORT_TIMEOUT_SECONDS = 1;
constexpr double MAX_POLL_SECONDS = 10;
enum { SILENT_TICKS_MAX = 3 }; /* requests would only accumulate for a child that hangs */

static struct poll {
    struct stack *stack;
    struct channel *requester;
    int64_t sequence;
    bool waits_for_transitions;
    double start_time;
    ev_timer deadline;
    struct poll *prev, *next;
} *polls;

static void remove_poll(struct poll *poll)
{
    ev_timer_stop(event_loop, &poll->deadline);
    DL_DELETE(polls, poll);
    free(poll);
}

static void send_status(struct poll *poll)
{
    json_auto_t *status = status_create_document(poll->stack, poll->sequence);
    channel_send(poll->requester, &(struct control){CONTROL_STATUS, .status = status});
    remove_poll(poll);
}

static void on_deadline(struct ev_loop *, ev_timer *timer, int)
{
    struct poll *poll = CONTAINER_OF(timer, struct poll, deadline);
    const struct child *child;
    DL_FOREACH (poll->stack->children, child)
        if (child->process.is_report_pending &&
            get_monotonic_seconds() - poll->start_time < MAX_POLL_SECONDS) {
            timer_arm(timer, REPORT_TIMEOUT_SECONDS);
            return;
        }
    send_status(poll);
}

static bool is_in_transition(const struct child *child)
{
    if (child->state >= CHILD_RETIRING)
        return !child->process.is_in_session;
    bool is_starting = child->state == CHILD_STARTING || child->state == CHILD_BACKOFF;
    return is_starting && child->failed_start_count == 0 && !child->process.awaits_peer;
}

static bool is_complete(const struct poll *poll)
{
    const struct child *child;
    DL_FOREACH (poll->stack->children, child)
        if ((child_is_running(child) && child->process.reported_sequence < poll->sequence) ||
            (poll->waits_for_transitions && is_in_transition(child)))
            return false;
    return true;
}

void status_polls_advance(struct stack *stack)
{
    if (!polls)
        return;
    struct child *child;
    DL_FOREACH (stack->children, child) {
        struct process *process = &child->process;
        if (!child_is_running(child) || process->requested_sequence == stack->report_sequence)
            continue;
        if (process->silent_ticks < SILENT_TICKS_MAX ||
            process->reported_sequence == process->requested_sequence) {
            process->requested_sequence = stack->report_sequence;
            channel_send(&process->channel,
                         &(struct control){CONTROL_REPORT_REQUEST,
                                           .report.sequence = process->requested_sequence});
        }
    }
    struct poll *poll, *next;
    DL_FOREACH_SAFE (polls, poll, next)
        if (is_complete(poll))
            send_status(poll);
}

void status_poll_start(struct stack *stack, struct channel *requester, bool waits_for_transitions)
{
    struct poll *poll = NEW(struct poll);
    *poll = (struct poll){stack, requester, ++stack->report_sequence, waits_for_transitions,
                          get_monotonic_seconds()};
    DL_APPEND(polls, poll);
    ev_init(&poll->deadline, on_deadline);
    timer_arm(&poll->deadline, waits_for_transitions ? MAX_POLL_SECONDS : REPORT_TIMEOUT_SECONDS);
    stack_schedule_convergence(stack);
}

void status_polls_cancel(const struct channel *requester)
{
    struct poll *poll, *next;
    DL_FOREACH_SAFE (polls, poll, next)
        if (poll->requester == requester)
            remove_poll(poll);
}
