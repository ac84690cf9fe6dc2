/* Retries failures on other devices, excludes faulty devices, and holds the vote on outputs. */
#include "tuning/attribution.h"

#include "base/util.h"

#include <stdio.h>

enum { CONSECUTIVE_LOSSES_MAX = 3 };
/* How long a wrong result from a working device waits for a busy device to repeat it. */
constexpr double WRONG_RESULT_GRACE_PERIOD = 3;

static const char MINORITY_MESSAGE[] =
    "wrong result: the output differs from the output on which most candidates agree";
static const char TIE_MESSAGE[] =
    "wrong result: the candidates' outputs differ, and no group of them outnumbers the rest";

/* Leaves nullptr if memory is out; the outcome does not depend on the text. */
static void set_message(char **message, const char *text)
{
    free(*message);
    *message = strdup(text);
}

bool has_failed_on(const struct candidate *candidate, int device_index)
{
    for (int i = 0; i < candidate->failure_count; i++)
        if (candidate->failed_devices[i] == device_index)
            return true;
    return false;
}

static bool is_eligible(const struct scheduler *scheduler, int device_index,
                        const struct candidate *candidate)
{
    /* The last attempt is reserved for a working device, however many broken ones there are. */
    const struct device *device = &scheduler->devices[device_index];
    return device->fault_candidate == NO_INDEX && !has_failed_on(candidate, device_index) &&
           candidate->failure_count < FAILURES_MAX - (device->has_failed && !device->has_passed);
}

static bool is_retry_allowed(const struct scheduler *scheduler, int device_index,
                             const struct candidate *candidate)
{
    return scheduler->devices[device_index].is_connected &&
           is_eligible(scheduler, device_index, candidate);
}

static bool can_retry_elsewhere(const struct scheduler *scheduler,
                                const struct candidate *candidate, int excluded_device)
{
    for (int i = 0; i < scheduler->device_count; i++)
        if (i != excluded_device && is_retry_allowed(scheduler, i, candidate))
            return true;
    return false;
}

bool can_screen(const struct scheduler *scheduler, int device_index,
                const struct candidate *candidate)
{
    return is_retry_allowed(scheduler, device_index, candidate) &&
           (candidate->lost_device != device_index ||
            !can_retry_elsewhere(scheduler, candidate, device_index));
}

static void fail_candidate(struct scheduler *scheduler, int candidate_index)
{
    set_candidate_state(scheduler, &scheduler->candidates[candidate_index], CANDIDATE_FAILED);
    for (int i = 0; i < scheduler->device_count; i++)
        if (scheduler->devices[i].fault_candidate == candidate_index)
            scheduler->devices[i].fault_candidate = NO_INDEX;
}

/* Its failures of other candidates no longer count against those. */
static void exclude_device(struct scheduler *scheduler, int device_index, int fault_candidate)
{
    if (scheduler->devices[device_index].fault_candidate != NO_INDEX)
        return;
    scheduler->devices[device_index].fault_candidate = fault_candidate;
    for (int i = 0; i < scheduler->candidate_count; i++) {
        struct candidate *candidate = &scheduler->candidates[i];
        for (int j = 0; j < candidate->failure_count && i != fault_candidate; j++)
            if (candidate->failed_devices[j] == device_index)
                candidate->failed_devices[j] =
                    candidate->failed_devices[--candidate->failure_count];
        candidate->had_wrong_result &= candidate->failure_count > 0;
    }
}

static void add_failed_device(struct scheduler *scheduler, int device_index,
                              struct candidate *candidate)
{
    const struct device *device = &scheduler->devices[device_index];
    if (device->fault_candidate == NO_INDEX && !has_failed_on(candidate, device_index) &&
        candidate->failure_count < FAILURES_MAX - !device->has_passed)
        candidate->failed_devices[candidate->failure_count++] = device_index;
}

/* The baseline passed its check in an earlier batch, and is only ever timed. */
static void record_baseline_failure(struct scheduler *scheduler, int device_index)
{
    struct candidate *baseline = &scheduler->candidates[scheduler->baseline];
    const struct device *device = &scheduler->devices[device_index];
    if ((device->has_passed || baseline->passed_device != NO_INDEX) &&
        can_retry_elsewhere(scheduler, baseline, device_index))
        exclude_device(scheduler, device_index, scheduler->baseline);
    else if (device->has_passed && device->fault_candidate == NO_INDEX)
        fail_candidate(scheduler, scheduler->baseline);
    else
        add_failed_device(scheduler, device_index, baseline);
}

static void record_failure(struct scheduler *scheduler, int device_index, int candidate_index,
                           const struct job_result *result, double time)
{
    struct candidate *candidate = &scheduler->candidates[candidate_index];
    struct device *device = &scheduler->devices[device_index];
    device->has_failed = true;
    set_message(&device->error_message, result->error_message);
    if (candidate_index == scheduler->baseline) {
        record_baseline_failure(scheduler, device_index);
        return;
    }
    if (candidate->state == CANDIDATE_PASSED)
        set_candidate_state(scheduler, candidate, CANDIDATE_PENDING);
    set_message(&candidate->error_message, result->error_message);
    add_failed_device(scheduler, device_index, candidate);
    candidate->failure_time = time;
    candidate->had_wrong_result |= result->outcome == JOB_WRONG_RESULT;
    candidate->pass_count = 0;
}

static void record_pass(struct scheduler *scheduler, int candidate_index)
{
    struct candidate *candidate = &scheduler->candidates[candidate_index];
    /* A kernel with a data race is right only sometimes, so one pass does not clear it. */
    if (++candidate->pass_count < 2 && candidate->had_wrong_result)
        return;
    set_candidate_state(scheduler, candidate, CANDIDATE_PASSED);
    for (int i = 0; i < candidate->failure_count; i++)
        exclude_device(scheduler, candidate->failed_devices[i], candidate_index);
}

/* An output from a shared process may be another candidate's fault, and is first repeated. */
static void reject_minority_output(struct scheduler *scheduler, int candidate_index, double time)
{
    struct candidate *candidate = &scheduler->candidates[candidate_index];
    if (candidate->was_isolated)
        record_failure(scheduler, candidate->passed_device, candidate_index,
                       &(struct job_result){JOB_WRONG_RESULT, MINORITY_MESSAGE}, time);
    else
        set_candidate_state(scheduler, candidate, CANDIDATE_PENDING);
    candidate->needs_fresh_process = true;
}

void attribute_result(struct scheduler *scheduler, int device_index, const struct job *job,
                      const struct job_result *result, double time)
{
    struct candidate *candidate = &scheduler->candidates[job->candidate];
    if (candidate->state == CANDIDATE_FAILED)
        return;
    if (job->kind == JOB_SCREENING)
        set_candidate_state(scheduler, candidate, CANDIDATE_PENDING);
    candidate->consecutive_loss_count = 0;
    if (candidate->lost_device == device_index)
        candidate->lost_device = NO_INDEX;
    if (result->outcome != JOB_PASSED) {
        record_failure(scheduler, device_index, job->candidate, result, time);
        return;
    }
    if (job->kind == JOB_SCREENING || job->candidate == scheduler->baseline)
        candidate->passed_device = device_index;
    if (job->kind != JOB_SCREENING)
        return;
    scheduler->devices[device_index].has_passed = true;
    scheduler->has_output_classes |= result->output_class != NO_OUTPUT_CLASS;
    candidate->output_class = result->output_class;
    candidate->was_isolated = result->is_isolated || job->needs_fresh_process;
    if (scheduler->accepted_output_class != NO_OUTPUT_CLASS &&
        result->output_class != scheduler->accepted_output_class)
        reject_minority_output(scheduler, job->candidate, time);
    else
        record_pass(scheduler, job->candidate);
}

void attribute_loss(struct scheduler *scheduler, int device_index, int candidate_index,
                    const char *error_message, double time)
{
    struct device *device = &scheduler->devices[device_index];
    struct candidate *candidate = &scheduler->candidates[candidate_index];
    /* Jobs that were running at the previous loss belong to the same outage. */
    if (candidate->state == CANDIDATE_FAILED || device->last_activity_time < candidate->loss_time)
        return;
    if (candidate->lost_device == device_index &&
        can_retry_elsewhere(scheduler, candidate, device_index)) {
        set_message(&device->error_message, error_message);
        exclude_device(scheduler, device_index, candidate_index);
        return;
    }
    candidate->lost_device = device_index;
    candidate->loss_time = time;
    if (++candidate->consecutive_loss_count < CONSECUTIVE_LOSSES_MAX)
        return;
    char message[KIB(4)];
    snprintf(message, sizeof message,
             "the session ended %d times in a row while the kernel ran; the last time: %s",
             CONSECUTIVE_LOSSES_MAX, error_message);
    set_message(&candidate->error_message, message);
    fail_candidate(scheduler, candidate_index);
}

static bool is_failure_final(const struct scheduler *scheduler, const struct candidate *candidate,
                             double time)
{
    int working_count = 0, ineligible_count = 0;
    for (int i = 0; i < scheduler->device_count; i++) {
        working_count += has_failed_on(candidate, i) && scheduler->devices[i].has_passed;
        ineligible_count += !is_eligible(scheduler, i, candidate);
    }
    if (working_count >= 2 || candidate->failure_count == FAILURES_MAX)
        return true;
    if (can_retry_elsewhere(scheduler, candidate, NO_INDEX))
        return false;
    if (MAX(scheduler->farm_size, scheduler->device_count) <= ineligible_count)
        return true;
    double grace_period = working_count == 0            ? scheduler->grace_period
                          : candidate->had_wrong_result ? WRONG_RESULT_GRACE_PERIOD
                                                        : 0;
    return time >= candidate->failure_time + grace_period;
}

/*
 * Returns the best score of a class but `excluded_class`, and sets *best_class. The score is the
 * class's size, plus `replication_bonus` if more than one device has produced it.
 */
static int find_best_class(const struct scheduler *scheduler, int excluded_class,
                           int replication_bonus, int *best_class)
{
    int best_score = 0;
    for (int output_class = 0, class_count = 1; output_class < class_count; output_class++) {
        int size = 0, bonus = 0, device_index = NO_INDEX;
        for (int i = 0; i < scheduler->candidate_count; i++) {
            const struct candidate *candidate = &scheduler->candidates[i];
            class_count = MAX(class_count, candidate->output_class + 1);
            if (candidate->output_class != output_class)
                continue;
            if (size++ > 0 && candidate->passed_device != device_index)
                bonus = replication_bonus;
            device_index = candidate->passed_device;
        }
        if (size + bonus > best_score && output_class != excluded_class) {
            best_score = size + bonus;
            *best_class = output_class;
        }
    }
    return best_score;
}

static void accept_output_class(struct scheduler *scheduler, int output_class, double time)
{
    scheduler->accepted_output_class = output_class;
    for (int i = 0; i < scheduler->candidate_count; i++) {
        struct candidate *candidate = &scheduler->candidates[i];
        if (candidate->state == CANDIDATE_PASSED && i != scheduler->baseline &&
            candidate->output_class != output_class) {
            reject_minority_output(scheduler, i, time);
        } else if (candidate->had_wrong_result && candidate->output_class == output_class) {
            candidate->failure_count = 0;
            candidate->had_wrong_result = false;
            set_candidate_state(scheduler, candidate, CANDIDATE_PENDING);
        }
    }
}

/*
 * One faulty device can produce the largest class, so the first vote prefers a class from several
 * devices. The other candidates then run again elsewhere, and the second vote is by size alone.
 */
static void vote_on_outputs(struct scheduler *scheduler, double time)
{
    int bonus = scheduler->vote_count++ == 0 ? scheduler->candidate_count : 0;
    int output_class = scheduler->accepted_output_class;
    find_best_class(scheduler, NO_OUTPUT_CLASS, bonus, &output_class);
    if (output_class != scheduler->accepted_output_class)
        accept_output_class(scheduler, output_class, time);
}

void reject_tied_vote(struct scheduler *scheduler)
{
    int output_class;
    if (!scheduler->has_output_classes ||
        find_best_class(scheduler, scheduler->accepted_output_class, 0, &output_class) <
            find_best_class(scheduler, NO_OUTPUT_CLASS, 0, &output_class))
        return;
    for (int i = 0; i < scheduler->candidate_count; i++) {
        struct candidate *candidate = &scheduler->candidates[i];
        if (candidate->output_class != NO_OUTPUT_CLASS) {
            set_message(&candidate->error_message, TIE_MESSAGE);
            fail_candidate(scheduler, i);
        }
    }
}

/* A device that runs some candidates is better than none, once the others have left the farm. */
static void readmit_faulty_devices(struct scheduler *scheduler, double time)
{
    int faulty_count = 0;
    for (int i = 0; i < scheduler->device_count; i++) {
        faulty_count += scheduler->devices[i].fault_candidate != NO_INDEX;
        if (is_usable(&scheduler->devices[i]))
            scheduler->last_usable_time = time;
    }
    if (scheduler->farm_size > faulty_count ||
        time < scheduler->last_usable_time + scheduler->grace_period)
        return;
    for (int i = 0; i < scheduler->device_count; i++)
        if (scheduler->devices[i].has_passed)
            scheduler->devices[i].fault_candidate = NO_INDEX;
}

static void finalize_failures(struct scheduler *scheduler, double time)
{
    for (int i = 0; i < scheduler->first_unstarted; i++) {
        const struct candidate *candidate = &scheduler->candidates[i];
        if (candidate->state == CANDIDATE_PENDING && candidate->failure_count > 0 &&
            is_failure_final(scheduler, candidate, time))
            fail_candidate(scheduler, i);
    }
}

void settle_failures(struct scheduler *scheduler, double time)
{
    readmit_faulty_devices(scheduler, time);
    if (count_retries(scheduler) > 0)
        finalize_failures(scheduler, time);
    while (scheduler->has_output_classes && scheduler->vote_count < 2 &&
           scheduler->pending_count + scheduler->running_count == 0) {
        vote_on_outputs(scheduler, time);
        finalize_failures(scheduler, time);
    }
}
