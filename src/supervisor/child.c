/* A child's states and events. Nothing here touches a process. */
#include "supervisor/child.h"

#include "base/log.h"

#include <math.h>

constexpr double FIRST_DELAY_SECONDS = 0.1;
constexpr double FATAL_EXIT_DELAY_SECONDS = 1;
constexpr double MAX_DELAY_SECONDS = 30;
constexpr double STABLE_SECONDS = 10;
enum { MAX_START_ATTEMPTS = 3 };

struct transition {
    bool exists;
    enum child_state to;
};

// clang-format off
#define TO(state) {true, CHILD_##state}
static const struct transition transitions[CHILD_STATE_COUNT][CHILD_EVENT_COUNT] = {
    [CHILD_DOWN] = {
        [EVENT_START] = TO(STARTING),
        [EVENT_RETIRE] = TO(ENDED), [EVENT_STOP] = TO(ENDED), [EVENT_KILL] = TO(ENDED)},
    [CHILD_STARTING] = {
        [EVENT_READY] = TO(READY), [EVENT_EXIT] = TO(BACKOFF), [EVENT_FINISH] = TO(ENDED),
        [EVENT_RETIRE] = TO(RETIRING), [EVENT_STOP] = TO(STOPPING), [EVENT_KILL] = TO(KILLED)},
    [CHILD_READY] = {
        [EVENT_EXIT] = TO(BACKOFF), [EVENT_FINISH] = TO(ENDED),
        [EVENT_RETIRE] = TO(RETIRING), [EVENT_STOP] = TO(STOPPING), [EVENT_KILL] = TO(KILLED)},
    [CHILD_BACKOFF] = {
        [EVENT_TIMEOUT] = TO(DOWN),
        [EVENT_RETIRE] = TO(ENDED), [EVENT_STOP] = TO(ENDED), [EVENT_KILL] = TO(ENDED)},
    [CHILD_RETIRING] = {
        [EVENT_EXIT] = TO(ENDED),
        [EVENT_STOP] = TO(STOPPING), [EVENT_KILL] = TO(KILLED)},
    [CHILD_STOPPING] = {
        [EVENT_EXIT] = TO(ENDED), [EVENT_FINISH] = TO(ENDED),
        [EVENT_TIMEOUT] = TO(KILLED), [EVENT_KILL] = TO(KILLED)},
    [CHILD_KILLED] = {
        [EVENT_EXIT] = TO(ENDED), [EVENT_FINISH] = TO(ENDED),
        [EVENT_TIMEOUT] = TO(ENDED)}, /* KILL does not end a process blocked in a driver */
};
// clang-format on

struct child *child_new(struct child_spec *spec)
{
    struct child *child = NEW(struct child);
    *child = (struct child){.spec = spec, .is_desired = true, .listener = -1};
    child_reset_process(child);
    return child;
}

void child_reset_process(struct child *child)
{
    json_decref(child->process.report.document);
    child->process = (struct process){};
    child_report_decode(nullptr, &child->process.report);
}

void child_free(struct child *child)
{
    close_fd(&child->listener);
    spec_free(child->spec);
    json_decref(child->process.report.document);
    free(child->error);
    free(child);
}

bool child_accepts(const struct child *child, enum child_event event)
{
    return transitions[child->state][event].exists;
}

static void trace_transition(const struct child *child, enum child_event event,
                             enum child_state next)
{
    static const char *const states[CHILD_STATE_COUNT] = {
        "down", "starting", "ready", "backoff", "retiring", "stopping", "killed", "ended"};
    static const char *const events[CHILD_EVENT_COUNT] = {
        "", "start", "retire", "stop", "kill", "ready", "exit", "finish", "timeout"};
    if (getenv("RPCSTACK_TRACE"))
        log_info("%s: %s -> %s, on %s", child->spec->name, states[child->state], states[next],
                 events[event]);
}

bool child_advance(struct child *child, enum child_event event)
{
    if (!child_accepts(child, event))
        return false;
    enum child_state next = transitions[child->state][event].to;
    trace_transition(child, event, next);
    if (next == CHILD_STARTING) {
        child->start_count++;
    } else if (next == CHILD_READY) {
        child->was_ever_ready = true;
        child->ready_time = get_monotonic_seconds();
        child->failed_start_count = 0;
    } else if (next == CHILD_BACKOFF) {
        bool was_stable = child->state == CHILD_READY &&
                          get_monotonic_seconds() - child->ready_time >= STABLE_SECONDS;
        child->consecutive_exit_count = was_stable ? 1 : child->consecutive_exit_count + 1;
        child->failed_start_count += child->state == CHILD_STARTING;
    }
    child->state = next;
    return true;
}

bool child_is_running(const struct child *child)
{
    return child_accepts(child, EVENT_EXIT);
}

double child_get_restart_delay(const struct child *child)
{
    unsigned exit_count = child->consecutive_exit_count;
    double delay = exit_count < 2 ? 0 : ldexp(FIRST_DELAY_SECONDS, (int)MIN(exit_count - 2, 16));
    return MIN(MAX(delay, child->exited_fatally ? FATAL_EXIT_DELAY_SECONDS : 0), MAX_DELAY_SECONDS);
}

bool child_has_failed_to_start(const struct child *child)
{
    return !child->was_ever_ready &&
           child->failed_start_count >= (child->exited_fatally ? 1 : MAX_START_ATTEMPTS);
}

enum child_status_state child_get_status_state(const struct child *child)
{
    if (child->state >= CHILD_RETIRING)
        return STATUS_STOPPING;
    if (child->failed_start_count > 0)
        return STATUS_FAILED;
    return child->state == CHILD_READY      ? STATUS_READY
           : child->state == CHILD_STARTING ? STATUS_STARTING
                                            : STATUS_WAITING;
}
