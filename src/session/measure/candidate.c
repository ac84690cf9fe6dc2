/* The steps of one candidate's run, each with the outcome that its failure has. */
#include "session/measure/candidate.h"

#include "base/error.h"
#include "runtime/builtin/linking.h"
#include "session/crash.h"
#include "session/functions/loading.h"
#include "session/measure/check.h"
#include "session/measure/timer.h"

#include <stdio.h>

/* A candidate this slow can never be chosen, so the timed data sets are check enough. */
constexpr double SINGLE_CHECK_RATIO = 3;
constexpr double SINGLE_CHECK_SECONDS = 5e-3;
/* Filling and comparing large tensors must not count against a short timeout. */
constexpr double OWN_WORK_SECONDS_MAX = 120;

struct candidate_run {
    const struct job *job;
    struct arguments *arguments;
    struct kernel_timer timer;
    struct executor_report *report;
};

static void suspend_timeout(const struct candidate_run *run)
{
    run->report->deadline = get_monotonic_seconds() + OWN_WORK_SECONDS_MAX;
}

static struct module *load_module(const struct session *session, const struct module_file *file)
{
    struct module *module =
        file->image ? load_started_image(session, start_image(file->image), file->path) : nullptr;
    bool is_final = module || (file->image && get_error_code() != ERROR_UNSUPPORTED_OBJECT);
    return is_final ? module : load_module_file(session, file->path);
}

/* A GPU's executor runs many candidates, and its driver may compile each module as it loads. */
static int load_entry_function(struct session *session, const struct module_file *file,
                               struct kernel_timer *timer)
{
    static struct loaded_module {
        uint64_t id;
        struct value module, function;
    } modules[MEASURE_MODULE_CACHE_COUNT];
    uint64_t id = timer->request->module_id;
    struct loaded_module *loaded = &modules[id % COUNT(modules)];
    if (loaded->id != id || !loaded->function.type) {
        value_clear(&loaded->function);
        value_clear(&loaded->module);
        loaded->id = id;
        if (return_object(&loaded->module, load_module(session, file)) < 0)
            return wrap_error("cannot load the module: %s", get_error_message());
        loaded->module.object->label = copy_string(get_basename(file->path));
        if (find_labeled_function(loaded->module.module, "main", true, &loaded->function) < 0)
            return -1;
    }
    timer->module = loaded->module.module;
    timer->function = loaded->function.function;
    return timer->function ? 0 : fail("the module has no entry function");
}

static void append_summary(const struct candidate_run *run, size_t index, const void *contents)
{
    struct measure_reply *reply = &run->report->reply;
    struct output_summary summary;
    if (reply->summary_size > sizeof reply->summary - sizeof summary)
        return;
    summarise_output(run->job, index, contents, &summary);
    memcpy(reply->summary + reply->summary_size, &summary, sizeof summary);
    reply->summary_size += sizeof summary;
}

static enum measure_outcome check_outputs(const struct candidate_run *run, uint32_t set)
{
    const struct job *job = run->job;
    suspend_timeout(run);
    if (arguments_check_padding(run->arguments) < 0)
        return MEASURE_KERNEL_ERROR;
    bool needs_summary = job->header.summary_tolerance > 0 && set == 0;
    for (size_t i = 0; i < job->header.argument_count; i++) {
        const struct task_entry *entry = get_task_entry(job, set, i);
        if (!entry->expected_offset && !needs_summary)
            continue;
        const void *contents = arguments_read(run->arguments, run->timer.runtime, i);
        if (!contents)
            return MEASURE_DEVICE_ERROR;
        if (entry->expected_offset && check_output(job, set, i, contents) < 0)
            return MEASURE_WRONG_RESULT;
        if (needs_summary &&
            (entry->role == ARGUMENT_OUTPUT || arguments_is_modified(run->arguments, i, contents)))
            append_summary(run, i, contents);
    }
    return MEASURE_OK;
}

/* The tuner gives constant initial contents only to an output that a call overwrites unread. */
static bool is_idempotent(const struct job *job, uint32_t set)
{
    for (size_t i = 0; i < job->header.argument_count; i++) {
        const struct task_entry *entry = get_task_entry(job, set, i);
        if (entry->role != ARGUMENT_INPUT && (!entry->expected_offset || entry->literal_offset ||
                                              entry->spec.low < entry->spec.high))
            return false;
    }
    return true;
}

static enum measure_outcome run_data_set(const struct candidate_run *run, uint32_t set)
{
    const struct job *job = run->job;
    bool is_screening = job->request.mode == MEASURE_SCREEN;
    struct sample first;
    suspend_timeout(run);
    if (arguments_select_set(run->arguments, run->timer.runtime, job, set) < 0)
        return MEASURE_DEVICE_ERROR;
    if (time_first_call(&run->timer, &first) < 0)
        return MEASURE_KERNEL_ERROR;
    enum measure_outcome outcome = is_screening ? check_outputs(run, set) : MEASURE_OK;
    if (outcome != MEASURE_OK || set >= job->header.timed_set_count)
        return outcome;

    struct timing timing;
    if (complete_timing(&run->timer, first, &timing) < 0)
        return MEASURE_KERNEL_ERROR;
    struct measure_reply *reply = &run->report->reply;
    reply->seconds += timing.seconds;
    reply->sample_count += timing.sample_count;
    reply->is_disturbed |= !timing.is_undisturbed;
    double best_seconds = job->request.best_seconds;
    run->report->is_pruned =
        set + 1 == job->header.timed_set_count && best_seconds > 0 &&
        timing.seconds > MAX(SINGLE_CHECK_SECONDS, SINGLE_CHECK_RATIO * best_seconds);
    /* Scratch memory is zero in a first call, which hides a missing initialisation. */
    bool is_only_set = job->end_set - job->first_set == 1;
    return is_screening && is_only_set && timing.has_repeated && is_idempotent(job, set)
               ? check_outputs(run, set)
               : MEASURE_OK;
}

static enum measure_outcome run_steps(struct session *session, const struct module_file *file,
                                      struct candidate_run *run)
{
    const struct job *job = run->job;
    suspend_timeout(run);
    if (job->request.device_type != kDLCPU &&
        arguments_prepare(run->arguments, session->runtime, job) < 0)
        return MEASURE_DEVICE_ERROR;
    run->timer.args = run->arguments->values;
    extend_deadline(&run->timer, 1);
    if (load_entry_function(session, file, &run->timer) < 0)
        return MEASURE_LOAD_FAILED;
    record_running_function(session->shared, run->timer.function);
    enum measure_outcome outcome = MEASURE_OK;
    for (uint32_t set = job->first_set;
         set < job->end_set && outcome == MEASURE_OK && !run->report->is_pruned; set++)
        outcome = run_data_set(run, set);
    return outcome;
}

void run_candidate(struct session *session, const struct job *job, struct arguments *arguments,
                   const struct module_file *file, struct executor_report *report)
{
    struct candidate_run run = {.job = job,
                                .arguments = arguments,
                                .timer = {.runtime = session->runtime,
                                          .request = &job->request,
                                          .argument_count = (int)job->header.argument_count,
                                          .deadline = &report->deadline},
                                .report = report};
    set_error("the kernel returned an error code without a message");
    report->reply.outcome = run_steps(session, file, &run);
    if (report->reply.outcome != MEASURE_OK)
        snprintf(report->reply.message, sizeof report->reply.message, "%s", get_error_message());
    fflush(stdout);
    report->is_complete = true;
}
