/* A running stack's desired and current state. Code that changes either schedules convergence. */
#pragma once

#include "config/plan.h"
#include "supervisor/child.h"

struct stack {
    const struct plan_request *request;
    struct settings settings;
    const char *name;     /* nullptr if it has no control socket */
    const char *log_file; /* or nullptr */
    int original_stderr;  /* for run's command, if there is a log file; or -1 */
    int64_t open_files;   /* the soft limit at startup */
    struct child *children;

    /* Desired state. */
    bool should_stop, should_skip_grace;
    bool fails_on_start_timeout;
    int64_t report_sequence; /* every child is to send a report with this number */

    /* Current state. */
    double start_time;
    bool is_start_overdue; /* start_timeout has expired */
    bool is_listening;     /* ready, except for an unreachable tracker or proxy */
    bool is_ready;
    bool has_orphans; /* descendants of a dead child are still being killed */
    int exit_status;
    char *error; /* why it stops, if that is a failure */

    json_t *local_holder_cache; /* see status.c */
    ev_idle convergence;        /* never started, only fed */
};

/* Runs the planner once the current event has been handled. */
void stack_schedule_convergence(struct stack *stack);
void stack_stop(struct stack *stack);
/* Stops the stack, with get_error_message() as the cause. */
void stack_fail(struct stack *stack);

/* The first desired child that matches, or nullptr. ROLE_SERVER matches command servers too. */
struct child *stack_find_role(const struct stack *stack, enum role_id role);
struct child *stack_find_name(const struct stack *stack, const char *name);
bool stack_runs_commands(const struct stack *stack);

/* The seconds between TERM and KILL. */
double stack_get_stop_timeout(const struct stack *stack, enum role_id role);
