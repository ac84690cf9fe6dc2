/* Translates signals into changes of the desired state. */
#include "supervisor/signals.h"

#include "base/error.h"
#include "os/process.h"
#include "supervisor/reload.h"

#include <utlist.h>

/* Some senders, timeout(1) for one, signal a process and its group; that counts as one signal. */
constexpr double DUPLICATE_SIGNAL_SECONDS = 0.2;
/* Sent when the thread that started us ends, even if its process continues. */
#define PARENT_SIGNAL SIGURG

static struct stack *stack;
static double first_signal_time;

static void send_to_commands(enum control_kind kind, int signal)
{
    struct child *child;
    DL_FOREACH (stack->children, child)
        if (child->spec->role == ROLE_COMMAND)
            channel_send(&child->process.channel, &(struct control){kind, .signal = signal});
}

static void stop_for_signal(int signal)
{
    if (first_signal_time > 0) {
        if (get_monotonic_seconds() - first_signal_time < DUPLICATE_SIGNAL_SECONDS)
            return;
        stack->should_skip_grace = true;
        stack_stop(stack);
        return;
    }
    first_signal_time = get_monotonic_seconds();
    if (stack_runs_commands(stack)) {
        send_to_commands(CONTROL_STOP_BY_SIGNAL, signal); /* the stack stops once they exit */
        return;
    }
    if (stack->request->command && !stack->is_ready)
        stack->exit_status = 128 + signal;
    stack_stop(stack);
}

static bool can_reload()
{
    return stack->settings.config || stack->log_file;
}

static void on_signal(int signal, bool from_terminal)
{
    bool commands_run = stack_runs_commands(stack);
    /* The terminal has sent it to the command too, which may handle it and continue. */
    if (commands_run && from_terminal && (signal == SIGINT || signal == SIGQUIT))
        return;
    if (signal == PARENT_SIGNAL) {
        if (stack->settings.parent && getppid() != stack->settings.parent)
            stack_stop(stack);
    } else if (commands_run && signal != SIGTERM && signal != SIGINT) {
        if (signal == SIGHUP)
            reopen_log(stack);
        send_to_commands(CONTROL_FORWARD_SIGNAL, signal);
    } else if (signal == SIGHUP && can_reload()) {
        reload_stack(stack);
    } else if (signal != SIGUSR1 && signal != SIGUSR2) {
        stop_for_signal(signal);
    }
}

int signals_watch(struct stack *watched, exit_handler *on_child_exit)
{
    stack = watched;
    struct sigaction hangup;
    sigaction(SIGHUP, nullptr, &hangup);
    bool under_nohup = hangup.sa_handler == SIG_IGN &&
                       (stack->request->command ? !stack->settings.config : !can_reload());
    int signals[] = {
        SIGTERM, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, PARENT_SIGNAL, under_nohup ? 0 : SIGHUP, 0};
    if (watch_signals(signals, on_signal, on_child_exit) < 0)
        return -1;
    if (stack->settings.parent) {
        set_parent_death_signal(PARENT_SIGNAL);
        if (getppid() != stack->settings.parent)
            return fail("parent: process %lld did not start this one, or has ended",
                        stack->settings.parent);
    }
    return 0;
}
