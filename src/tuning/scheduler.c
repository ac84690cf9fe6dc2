/* Assigns screenings and timing rounds to devices, and decides when a batch is finished. */
#include "tuning/scheduler.h"

#include "base/util.h"
#include "tuning/attribution.h"
#include "tuning/estimation.h"

#include <math.h>

enum {
    QUEUED_SCREENINGS_MAX = 3,
    ROUND_TIMINGS_MAX = 6,    /* after one calibration */
    CALIBRATION_INTERVAL = 8, /* screening time between calibrations, in units of their cost */
};
/* No tuner holds an idle device for longer, so two tuners cannot wait for each other. */
constexpr double IDLE_RELEASE_SECONDS = 1;
constexpr double ROUND_SLOWDOWN_MAX = 0.25; /* as a logarithm, against the fastest usable device */
constexpr double QUEUED_SECONDS_MAX = 0.25;
constexpr double QUEUED_SCREENING_SECONDS_MAX = 0.01; /* of the top candidate's call */

struct scheduler *scheduler_create(const struct scheduler_options *options)
{
    bool has_baseline = options->baseline_seconds > 0;
    int count = options->candidate_count + has_baseline;
    struct scheduler *scheduler = malloc(sizeof *scheduler);
    struct candidate *candidates = calloc((size_t)MAX(count, 1), sizeof *candidates);
    if (!scheduler || !candidates) {
        free(scheduler);
        free(candidates);
        return nullptr;
    }
    for (int i = 0; i < count; i++)
        candidates[i] = (struct candidate){.passed_device = NO_INDEX,
                                           .output_class = NO_OUTPUT_CLASS,
                                           .lost_device = NO_INDEX,
                                           .loss_time = -INFINITY,
                                           .screening.device = NO_INDEX};
    int baseline = has_baseline ? count - 1 : NO_INDEX;
    if (has_baseline) {
        candidates[baseline].state = CANDIDATE_PASSED;
        candidates[baseline].is_timed = candidates[baseline].was_isolated = true;
        candidates[baseline].log_time = candidates[baseline].screening.log_seconds =
            log(options->baseline_seconds);
    }
    *scheduler =
        (struct scheduler){.candidates = candidates,
                           .candidate_count = count,
                           .baseline = baseline,
                           .baseline_seconds = options->baseline_seconds,
                           .pending_count = options->candidate_count,
                           .farm_size = FARM_SIZE_UNKNOWN,
                           .lease_limit = options->lease_limit,
                           .grace_period = options->grace_period,
                           .has_cooldown = options->has_cooldown,
                           .min_timing_seconds = options->min_timing_seconds,
                           .min_timing_call_count = fmax(options->min_timing_call_count, 1),
                           .accepted_output_class = NO_OUTPUT_CLASS,
                           .calibration_candidate = baseline,
                           .top_candidate = baseline};
    return scheduler;
}

void scheduler_destroy(struct scheduler *scheduler)
{
    if (!scheduler)
        return;
    for (int i = 0; i < scheduler->candidate_count; i++)
        free(scheduler->candidates[i].error_message);
    for (int i = 0; i < scheduler->device_count; i++)
        free(scheduler->devices[i].error_message);
    free(scheduler->candidates);
    free(scheduler->devices);
    free(scheduler);
}

int scheduler_add_device(struct scheduler *scheduler, double relative_time)
{
    size_t count = (size_t)scheduler->device_count;
    if (powerof2(count)) {
        struct device *devices =
            reallocarray(scheduler->devices, MAX(2 * count, 1), sizeof *devices);
        if (!devices)
            return -1;
        scheduler->devices = devices;
    }
    scheduler->devices[count] = (struct device){
        .fault_candidate = NO_INDEX, .prior_log_slowdown = log(relative_time), .log_slowdown = NAN};
    return scheduler->device_count++;
}

void scheduler_set_farm_size(struct scheduler *scheduler, int device_count)
{
    scheduler->farm_size = device_count;
}

void scheduler_connect(struct scheduler *scheduler, int device_index, double time)
{
    struct device *device = &scheduler->devices[device_index];
    device->is_connected = true;
    device->last_activity_time = time;
    scheduler->connected_count++;
}

static void count_queued_job(struct scheduler *scheduler, const struct job *job, int change)
{
    scheduler->queued_job_count += change;
    if (job->kind == JOB_TIMING)
        scheduler->candidates[job->candidate].queued_sample_count += change;
    else if (job->kind == JOB_CALIBRATION)
        scheduler->queued_calibration_count += change;
}

static const struct queued_job *dequeue_job(struct scheduler *scheduler, struct device *device)
{
    const struct queued_job *queued = &device->jobs[device->next_job++];
    count_queued_job(scheduler, &queued->job, -1);
    return queued;
}

void scheduler_disconnect(struct scheduler *scheduler, int device_index, const char *loss_message,
                          double time)
{
    struct device *device = &scheduler->devices[device_index];
    device->is_connected = false;
    scheduler->connected_count--;
    if (loss_message && device->next_job < device->job_count)
        attribute_loss(scheduler, device_index, device->jobs[device->next_job].job.candidate,
                       loss_message, time);
    while (device->next_job < device->job_count) {
        const struct job *job = &dequeue_job(scheduler, device)->job;
        struct candidate *candidate = &scheduler->candidates[job->candidate];
        if (job->kind == JOB_SCREENING && candidate->state == CANDIDATE_RUNNING)
            set_candidate_state(scheduler, candidate, CANDIDATE_PENDING);
    }
}

static double predict_seconds(const struct scheduler *scheduler, const struct device *device,
                              int candidate_index)
{
    return candidate_index == NO_INDEX ? 0
                                       : exp(scheduler->candidates[candidate_index].log_time +
                                             estimate_log_slowdown(scheduler, device));
}

/* Returns the job's approximate duration. */
static double enqueue_job(struct scheduler *scheduler, struct device *device, enum job_kind kind,
                          int candidate_index)
{
    struct candidate *candidate = &scheduler->candidates[candidate_index];
    double seconds = predict_seconds(
        scheduler, device, kind == JOB_SCREENING ? scheduler->top_candidate : candidate_index);
    struct queued_job *queued = &device->jobs[device->job_count++];
    *queued = (struct queued_job){
        {kind, candidate_index, seconds, kind == JOB_SCREENING && candidate->needs_fresh_process},
        scheduler->calibration_generation,
        candidate->log_time};
    count_queued_job(scheduler, &queued->job, 1);
    if (kind == JOB_SCREENING) {
        set_candidate_state(scheduler, candidate, CANDIDATE_RUNNING);
        scheduler->first_unstarted += candidate_index == scheduler->first_unstarted;
    }
    return estimate_job_seconds(scheduler, kind, seconds);
}

static int find_retry(const struct scheduler *scheduler, int device_index)
{
    for (int i = 0; i < scheduler->first_unstarted && count_retries(scheduler) > 0; i++) {
        const struct candidate *candidate = &scheduler->candidates[i];
        if (candidate->state == CANDIDATE_PENDING && can_screen(scheduler, device_index, candidate))
            return i;
    }
    return NO_INDEX;
}

static int count_missing_samples(const struct candidate *candidate)
{
    if (candidate->state != CANDIDATE_PASSED)
        return 0;
    return MAX(candidate->target_sample_count - candidate->sample_count -
                   candidate->queued_sample_count,
               0);
}

static int count_all_missing_samples(const struct scheduler *scheduler)
{
    int count = 0;
    for (int i = 0; i < scheduler->candidate_count; i++)
        count += count_missing_samples(&scheduler->candidates[i]);
    return count;
}

static bool can_calibrate(const struct scheduler *scheduler, int device_index)
{
    if (scheduler->calibration_candidate == NO_INDEX)
        return false;
    const struct candidate *candidate = &scheduler->candidates[scheduler->calibration_candidate];
    /* A device that failed the baseline must first prove on a screening that it works. */
    return candidate->state == CANDIDATE_PASSED &&
           (!has_failed_on(candidate, device_index) || scheduler->devices[device_index].has_passed);
}

/* Between screenings, often enough to follow the device's speed for a bounded share of its time. */
static void enqueue_periodic_calibration(struct scheduler *scheduler, struct device *device)
{
    int top = scheduler->top_candidate;
    double cost =
        estimate_job_seconds(scheduler, JOB_CALIBRATION,
                             predict_seconds(scheduler, device, scheduler->calibration_candidate));
    bool is_replacing = is_calibration_candidate_slow(scheduler) &&
                        scheduler->candidates[top].state == CANDIDATE_PASSED &&
                        scheduler->candidates[top].queued_sample_count == 0;
    bool is_first = isnan(device->log_slowdown) &&
                    scheduler->pending_count >= CALIBRATION_INTERVAL * scheduler->connected_count;
    if (!is_first &&
        device->uncalibrated_seconds < cost * (is_replacing ? 4 : CALIBRATION_INTERVAL))
        return;
    enqueue_job(scheduler, device, JOB_CALIBRATION, scheduler->calibration_candidate);
    if (is_replacing)
        enqueue_job(scheduler, device, JOB_TIMING, top);
}

/* Short screenings share a round trip, as long as enough remain for every other device. */
static bool can_queue_screening(const struct scheduler *scheduler, const struct device *device)
{
    int device_count = MIN(scheduler->farm_size, scheduler->lease_limit);
    return !scheduler->has_cooldown && device->has_passed && !device->has_failed &&
           count_unstarted(scheduler) / QUEUED_SCREENINGS_MAX >= MAX(device_count, 1) &&
           predict_seconds(scheduler, device, scheduler->top_candidate) <
               QUEUED_SCREENING_SECONDS_MAX;
}

static bool enqueue_screening(struct scheduler *scheduler, int device_index)
{
    struct device *device = &scheduler->devices[device_index];
    int index = find_retry(scheduler, device_index);
    if (index == NO_INDEX && count_unstarted(scheduler) == 0)
        return false;
    index = index == NO_INDEX ? scheduler->first_unstarted : index;
    if (can_calibrate(scheduler, device_index))
        enqueue_periodic_calibration(scheduler, device);
    enqueue_job(scheduler, device, JOB_SCREENING, index);
    for (int i = 1; i < QUEUED_SCREENINGS_MAX && can_queue_screening(scheduler, device); i++)
        enqueue_job(scheduler, device, JOB_SCREENING, scheduler->first_unstarted);
    return true;
}

/* The candidate with the fewest samples among those that this round does not have yet. */
static int choose_timing(const struct scheduler *scheduler, const struct device *device,
                         int round_start)
{
    int chosen = NO_INDEX, fewest = INT_MAX;
    for (int i = 0; i < scheduler->candidate_count; i++) {
        const struct candidate *candidate = &scheduler->candidates[i];
        int count = candidate->sample_count + candidate->queued_sample_count;
        bool is_eligible = count < fewest && count_missing_samples(candidate) > 0;
        for (int j = round_start; is_eligible && j < device->job_count; j++)
            is_eligible = device->jobs[j].job.candidate != i;
        if (is_eligible) {
            chosen = i;
            fewest = count;
        }
    }
    return chosen;
}

/* Takes this device's share of the missing samples, in as many rounds as fit one round trip. */
static void enqueue_rounds(struct scheduler *scheduler, struct device *device)
{
    int fast_count = 0;
    double fastest = INFINITY, seconds = 0;
    for (int i = 0; i < scheduler->device_count; i++)
        if (is_usable(&scheduler->devices[i]) && can_calibrate(scheduler, i))
            fastest = fmin(fastest, estimate_log_slowdown(scheduler, &scheduler->devices[i]));
    for (int i = 0; i < scheduler->device_count; i++)
        fast_count += is_usable(&scheduler->devices[i]) &&
                      estimate_log_slowdown(scheduler, &scheduler->devices[i]) <=
                          fastest + ROUND_SLOWDOWN_MAX;
    bool is_fast = estimate_log_slowdown(scheduler, device) <= fastest + ROUND_SLOWDOWN_MAX;
    int divisor = MAX(fast_count, 1);
    int timing_quota = is_fast ? howmany(count_all_missing_samples(scheduler), divisor) : 0;
    int round_quota = is_fast ? howmany(count_missing_calibrations(scheduler), divisor) : 0;
    round_quota = MAX(round_quota, device->uncalibrated_screening_count > 0);
    while ((timing_quota > 0 || round_quota-- > 0) && seconds < QUEUED_SECONDS_MAX &&
           device->job_count + ROUND_TIMINGS_MAX < QUEUED_JOBS_MAX) {
        int start = device->job_count;
        round_quota -= timing_quota > 0;
        seconds +=
            enqueue_job(scheduler, device, JOB_CALIBRATION, scheduler->calibration_candidate);
        for (int i = 0, index; i < ROUND_TIMINGS_MAX && timing_quota > 0 &&
                               (index = choose_timing(scheduler, device, start)) != NO_INDEX;
             i++, timing_quota--)
            seconds += enqueue_job(scheduler, device, JOB_TIMING, index);
    }
}

/* Whether the screening has no calibration, and its device cannot supply one now. */
static bool is_unscalable(const struct scheduler *scheduler, const struct candidate *candidate)
{
    const struct screening *screening = &candidate->screening;
    return candidate->state == CANDIDATE_PASSED && candidate->sample_count == 0 &&
           isnan(screening->log_slowdown_before) && isnan(screening->log_slowdown_after) &&
           !is_usable(&scheduler->devices[screening->device]);
}

static void requeue_unscalable(struct scheduler *scheduler)
{
    for (int i = 0; i < scheduler->candidate_count; i++) {
        struct candidate *candidate = &scheduler->candidates[i];
        if (candidate->queued_sample_count == 0 && is_unscalable(scheduler, candidate)) {
            candidate->is_timed = false;
            set_candidate_state(scheduler, candidate, CANDIDATE_PENDING);
        }
    }
}

int scheduler_assign(struct scheduler *scheduler, int device_index, double time)
{
    struct device *device = &scheduler->devices[device_index];
    device->next_job = device->job_count = 0;
    if (is_usable(device) && !enqueue_screening(scheduler, device_index) &&
        can_calibrate(scheduler, device_index) &&
        (scheduler->are_rounds_due || device->uncalibrated_screening_count > 0))
        enqueue_rounds(scheduler, device);
    if (device->job_count > 0)
        device->last_activity_time = time;
    return time > device->last_activity_time + IDLE_RELEASE_SECONDS ? SCHEDULER_RELEASE
                                                                    : device->job_count;
}

const struct job *scheduler_get_job(const struct scheduler *scheduler, int device_index,
                                    int position)
{
    const struct device *device = &scheduler->devices[device_index];
    int index = device->next_job + position;
    return index < device->job_count ? &device->jobs[index].job : nullptr;
}

void scheduler_report(struct scheduler *scheduler, int device_index,
                      const struct job_result *result, double time)
{
    struct device *device = &scheduler->devices[device_index];
    const struct queued_job *queued = dequeue_job(scheduler, device);
    const struct job *job = &queued->job;
    bool has_passed = result->outcome == JOB_PASSED;
    attribute_result(scheduler, device_index, job, result, time);
    device->last_activity_time = time;
    if (job->kind == JOB_CALIBRATION)
        device->has_calibration_failed = !has_passed;
    if (!has_passed)
        return;
    if (job->kind == JOB_SCREENING)
        record_screening(scheduler, device_index, job->candidate, result);
    else if (job->kind == JOB_CALIBRATION)
        record_calibration(scheduler, device_index, queued, result->seconds);
    else if (!device->has_calibration_failed)
        record_timing(scheduler, device_index, queued, result->seconds);
}

static bool has_uncalibrated_screenings(const struct scheduler *scheduler)
{
    for (int i = 0; i < scheduler->device_count; i++)
        if (is_usable(&scheduler->devices[i]) && can_calibrate(scheduler, i) &&
            scheduler->devices[i].uncalibrated_screening_count > 0)
            return true;
    return false;
}

/* Where candidates share a process, the winner must also pass in a fresh one. */
static bool requeue_unconfirmed_winner(struct scheduler *scheduler)
{
    if (scheduler->top_candidate == NO_INDEX)
        return false;
    struct candidate *winner = &scheduler->candidates[scheduler->top_candidate];
    if (winner->was_isolated)
        return false;
    winner->needs_fresh_process = true;
    set_candidate_state(scheduler, winner, CANDIDATE_PENDING);
    return true;
}

bool scheduler_update(struct scheduler *scheduler, double time)
{
    if (scheduler->is_finished)
        return true;
    settle_failures(scheduler, time);
    if (count_unstarted(scheduler) > 0) {
        /* Ranking after every screening would make a batch's cost quadratic. */
        if (scheduler->is_ranking_stale)
            update_sample_targets(scheduler);
        return false;
    }
    if (scheduler->connected_count > 0 || scheduler->pending_count == 0)
        requeue_unscalable(scheduler);
    update_sample_targets(scheduler);
    scheduler->are_rounds_due =
        count_all_missing_samples(scheduler) + count_missing_calibrations(scheduler) > 0;
    if (scheduler->pending_count + scheduler->queued_job_count > 0 || scheduler->are_rounds_due ||
        has_uncalibrated_screenings(scheduler) || requeue_unconfirmed_winner(scheduler))
        return false;
    compute_recorded_seconds(scheduler);
    reject_tied_vote(scheduler);
    return scheduler->is_finished = true;
}

int scheduler_count_needed_leases(const struct scheduler *scheduler)
{
    if (scheduler->is_finished)
        return 0;
    int farm_size = scheduler->farm_size == FARM_SIZE_UNKNOWN ? 1 : scheduler->farm_size;
    int demand = MAX(scheduler->pending_count, scheduler->queued_job_count == 0);
    /* One request beyond the farm's size catches a device that the tracker has not counted. */
    return MIN(MIN(demand, MAX(farm_size - scheduler->connected_count, 1)),
               scheduler->lease_limit - scheduler->connected_count);
}

bool scheduler_has_retries(const struct scheduler *scheduler)
{
    return count_retries(scheduler) > 0;
}

double scheduler_get_seconds(const struct scheduler *scheduler, int candidate_index)
{
    const struct candidate *candidate = &scheduler->candidates[candidate_index];
    return candidate->state == CANDIDATE_FAILED ? 0 : candidate->recorded_seconds;
}

const char *scheduler_get_error(const struct scheduler *scheduler, int candidate_index)
{
    const struct candidate *candidate = &scheduler->candidates[candidate_index];
    if (candidate->state != CANDIDATE_FAILED)
        return nullptr;
    return candidate->error_message ? candidate->error_message : "the measurement failed";
}

double scheduler_get_relative_time(const struct scheduler *scheduler, int device_index)
{
    return exp(scheduler->devices[device_index].prior_log_slowdown);
}

const char *scheduler_get_device_fault(const struct scheduler *scheduler, int device_index)
{
    const struct device *device = &scheduler->devices[device_index];
    if (device->fault_candidate == NO_INDEX)
        return nullptr;
    return device->error_message ? device->error_message : "the measurement failed";
}
