/* The deadline for starting, and the announcement. */
#include "supervisor/startup.h"

#include "base/buffer.h"
#include "base/error.h"
#include "base/log.h"
#include "supervisor/environment.h"
#include "supervisor/planner.h"
#include "supervisor/systemd.h"

#include <fcntl.h>
#include <utlist.h>

constexpr double DEFAULT_START_SECONDS = 30;

static ev_timer deadline;

static void on_deadline(struct ev_loop *, ev_timer *timer, int)
{
    struct stack *stack = timer->data;
    stack->is_start_overdue = true;
    stack_schedule_convergence(stack);
}

void startup_begin(struct stack *stack)
{
    const struct settings *settings = &stack->settings;
    bool is_explicit = raw_settings_get(&settings->raw, "start-timeout");
    double timeout = is_explicit ? settings->start_timeout : DEFAULT_START_SECONDS;
    /* A service waits for its tracker indefinitely; a caller that waits for the stack must not. */
    stack->fails_on_start_timeout =
        is_explicit || settings->detach || settings->parent || stack->request->command;
    ev_init(&deadline, on_deadline);
    deadline.data = stack;
    if (timeout > 0)
        timer_arm(&deadline, timeout);
}

void startup_extend_timeout(const struct stack *stack)
{
    if (ev_is_active(&deadline) && !raw_settings_get(&stack->settings.raw, "start-timeout"))
        timer_arm(&deadline, DEFAULT_START_SECONDS);
}

/* Sets the error message to the reason why a child is not ready. */
static void set_start_error(const struct child *child)
{
    const struct endpoint *tracker = &child->spec->settings.tracker;
    if (child_has_failed_to_start(child)) {
        set_error("%s cannot start: %s", child->spec->name, child->error);
        return;
    }
    set_error("%s was not ready in time (--start-timeout)", child->spec->name);
    if (child->error)
        set_error("%s: %s", get_error_message(), child->error);
    else if (*child->process.start_phase)
        set_error("%s: %s", get_error_message(), child->process.start_phase);
    else if (is_server_role(child->spec->role))
        set_error("%s: the server has not registered with the tracker%s%s", get_error_message(),
                  *tracker->host ? " at " : "",
                  *tracker->host ? endpoint_format(tracker->host, tracker->port).text : "");
}

/* Writes once and then closes standard output, so a reader can wait for either. */
static int print_variables(const struct stack *stack)
{
    AUTO_STRINGS variables = get_stack_variables(stack);
    struct buffer lines = {};
    for (size_t i = 0; i < variables.count; i++) {
        buffer_append(&lines, variables.items[i], strlen(variables.items[i]));
        buffer_append(&lines, "\n", 1);
    }
    if (variables.count == 0 && stack->settings.detach)
        buffer_append(&lines, "\n", 1); /* empty output would mean that the supervisor had exited */
    int status = write_all(STDOUT_FILENO, buffer_data(&lines), buffer_size(&lines));
    buffer_clear(&lines);
    AUTO_CLOSE int null_fd = open("/dev/null", O_WRONLY | O_CLOEXEC);
    dup2(null_fd, STDOUT_FILENO);
    return status < 0 && stack->settings.detach
               ? fail("the process that started the stack has exited")
               : 0;
}

static void mark_ready(struct stack *stack)
{
    stack->is_ready = true;
    ev_timer_stop(event_loop, &deadline);
    const struct child *child;
    DL_FOREACH (stack->children, child)
        if (child->state == CHILD_STARTING && !child->error) {
            set_start_error(child);
            log_error("%s; continuing without it for now", get_error_message());
        }
    log_info("ready after %.1f ms", (get_monotonic_seconds() - stack->start_time) * 1e3);
    if (!stack->request->command && print_variables(stack) < 0)
        stack_fail(stack);
}

void startup_advance(struct stack *stack)
{
    if (stack->is_ready || stack->should_stop)
        return;
    const struct child *failed_child;
    enum start_result result = planner_evaluate_start(stack, &failed_child);
    if (result == START_FAILED) {
        set_start_error(failed_child);
        stack_fail(stack);
        return;
    }
    /* An unreachable tracker must not delay this host's boot. */
    if (result != START_PENDING && !stack->is_listening) {
        stack->is_listening = true;
        systemd_notify("READY=1");
    }
    if (result == START_READY)
        mark_ready(stack);
}
