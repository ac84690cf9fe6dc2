/* Turns measurements into relative times, and decides which candidates need more samples. */
#include "tuning/estimation.h"

#include "base/util.h"

#include <math.h>

enum { MIN_SAMPLES = 3, TOP_SAMPLES_MAX = 8, PRIOR_NOISE_WEIGHT = 3, PARALLEL_DEVICES = 4 };

/* Differences of logarithms, and so approximately relative errors. */
constexpr double TOLERANCE = 0.02; /* candidates this close need not be told apart */
constexpr double PRIOR_NOISE = 0.03;
constexpr double OUTLIER_DEVIATION = 0.15;
constexpr double SCREENING_MARGIN = 0.1;
constexpr double DISTURBED_MARGIN = 0.7;
constexpr double SAME_SPEED = 0.1;
constexpr double MUCH_FASTER = 0.26;
constexpr double SLOW_DEVICE = 0.4;

constexpr double SCREENING_Z_SCORE = 3.5;
constexpr double RANKING_Z_SCORE = 2.5;
constexpr double TOP_CANDIDATE_SECONDS = 0.04; /* spent on it even without a close second */
constexpr double MIN_SCREENING_SECONDS = 0.002;
/* Timings may take as long as the screenings, or this long for each candidate, up to a limit. */
constexpr double CANDIDATE_BUDGET_SECONDS = 0.03;
constexpr double BATCH_BUDGET_SECONDS = 1;

double estimate_log_slowdown(const struct scheduler *scheduler, const struct device *device)
{
    return isnan(device->log_slowdown)
               ? scheduler->default_log_slowdown + device->prior_log_slowdown
               : device->log_slowdown;
}

double estimate_job_seconds(const struct scheduler *scheduler, enum job_kind kind, double seconds)
{
    return kind == JOB_SCREENING
               ? fmax(seconds, MIN_SCREENING_SECONDS)
               : fmax(seconds * scheduler->min_timing_call_count, scheduler->min_timing_seconds);
}

static void insert_sorted(double *values, int count, double value)
{
    for (; count > 0 && values[count - 1] > value; count--)
        values[count] = values[count - 1];
    values[count] = value;
}

/* The mean of the middle half or so. */
static double compute_trimmed_mean(const double *sorted, int count)
{
    int trimmed_count = (count + 1) / 4;
    double sum = 0;
    for (int i = trimmed_count; i < count - trimmed_count; i++)
        sum += sorted[i];
    return sum / (count - 2 * trimmed_count);
}

/* fmax() and fmin() ignore a NAN, so one adjacent calibration stands for both. */
static void get_slowdown_range(const struct scheduler *scheduler, const struct screening *screening,
                               double *low, double *high)
{
    *low = fmin(screening->log_slowdown_before, screening->log_slowdown_after);
    *high = fmax(screening->log_slowdown_before, screening->log_slowdown_after);
    if (isnan(*low))
        *low = *high = estimate_log_slowdown(scheduler, &scheduler->devices[screening->device]);
}

static void update_log_time(const struct scheduler *scheduler, struct candidate *candidate)
{
    const struct screening *screening = &candidate->screening;
    int count = candidate->sample_count;
    double low, high;
    get_slowdown_range(scheduler, screening, &low, &high);
    double optimistic = screening->log_seconds - high -
                        (screening->is_disturbed && count == 0 ? DISTURBED_MARGIN : 0);
    candidate->log_time = count ? compute_trimmed_mean(candidate->samples, count)
                                : screening->log_seconds - (low + high) / 2;
    /* One sample may be an outlier, so it takes two to overrule the screening. */
    candidate->optimistic_log_time = count == 0            ? optimistic
                                     : count == 1          ? fmin(optimistic, candidate->samples[0])
                                     : count < MIN_SAMPLES ? candidate->samples[0]
                                                           : candidate->log_time;
}

static bool is_ranked(const struct candidate *candidate)
{
    return candidate->is_timed && candidate->state != CANDIDATE_FAILED;
}

static void offer_top_candidate(struct scheduler *scheduler, int index)
{
    const struct candidate *candidates = scheduler->candidates;
    int top = scheduler->top_candidate;
    if (is_ranked(&candidates[index]) &&
        (top == NO_INDEX || candidates[index].log_time < candidates[top].log_time))
        scheduler->top_candidate = index;
}

/* Replaces a candidate's measurements by their estimate, as if that were one screening. */
static void collapse_samples(struct candidate *candidate)
{
    candidate->screening = (struct screening){NO_INDEX, candidate->log_time};
    candidate->optimistic_log_time = candidate->log_time;
    candidate->sample_count = 0;
}

/* The error of its log_time offsets all later samples, which so cannot be mixed with earlier ones.
 */
static void set_calibration_candidate(struct scheduler *scheduler, int index)
{
    for (int i = 0; i < scheduler->candidate_count; i++)
        if (scheduler->candidates[i].sample_count > 0 || i == index)
            collapse_samples(&scheduler->candidates[i]);
    scheduler->calibration_candidate = index;
    scheduler->calibration_generation++;
    scheduler->calibration_count = 0;
}

void record_screening(struct scheduler *scheduler, int device_index, int candidate_index,
                      const struct job_result *result)
{
    struct device *device = &scheduler->devices[device_index];
    struct candidate *candidate = &scheduler->candidates[candidate_index];
    double job_seconds = estimate_job_seconds(scheduler, JOB_SCREENING, result->seconds);
    scheduler->screening_seconds += job_seconds;
    if (candidate->is_timed)
        return;
    candidate->is_timed = true;
    candidate->screening = (struct screening){device_index, log(result->seconds),
                                              device->log_slowdown, NAN, result->is_disturbed};
    update_log_time(scheduler, candidate);
    offer_top_candidate(scheduler, candidate_index);
    if (scheduler->calibration_candidate == NO_INDEX) {
        device->log_slowdown = estimate_log_slowdown(scheduler, device);
        set_calibration_candidate(scheduler, candidate_index);
        return;
    }
    device->uncalibrated_screening_count++;
    device->uncalibrated_seconds += job_seconds;
}

void record_calibration(struct scheduler *scheduler, int device_index,
                        const struct queued_job *queued, double seconds)
{
    struct device *device = &scheduler->devices[device_index];
    device->log_slowdown = log(seconds) - queued->calibration_log_time;
    device->calibrations[device->calibration_count++ % CALIBRATIONS_KEPT] = device->log_slowdown;
    scheduler->default_log_slowdown = device->log_slowdown - device->prior_log_slowdown;
    scheduler->calibration_count +=
        queued->calibration_generation == scheduler->calibration_generation;
    for (int i = 0; i < scheduler->candidate_count && device->uncalibrated_screening_count; i++) {
        struct screening *screening = &scheduler->candidates[i].screening;
        if (screening->device == device_index && isnan(screening->log_slowdown_after))
            screening->log_slowdown_after = device->log_slowdown;
    }
    device->uncalibrated_screening_count = 0;
    device->uncalibrated_seconds = 0;
    scheduler->are_targets_stale = scheduler->is_ranking_stale = true;
}

void record_timing(struct scheduler *scheduler, int device_index, const struct queued_job *queued,
                   double seconds)
{
    struct candidate *candidate = &scheduler->candidates[queued->job.candidate];
    scheduler->timing_seconds += estimate_job_seconds(scheduler, JOB_TIMING, seconds);
    scheduler->are_targets_stale = scheduler->is_ranking_stale = true;
    if (queued->calibration_generation == scheduler->calibration_generation &&
        candidate->sample_count < SAMPLES_MAX)
        insert_sorted(candidate->samples, candidate->sample_count++,
                      log(seconds) - scheduler->devices[device_index].log_slowdown);
}

bool is_calibration_candidate_slow(const struct scheduler *scheduler)
{
    return scheduler->candidates[scheduler->top_candidate].log_time <
           scheduler->candidates[scheduler->calibration_candidate].log_time - MUCH_FASTER;
}

/* A change of speed between a calibration and its timing must not go into all later samples. */
static bool is_log_time_reliable(const struct scheduler *scheduler,
                                 const struct candidate *candidate)
{
    double low, high;
    get_slowdown_range(scheduler, &candidate->screening, &low, &high);
    double screened = candidate->screening.log_seconds - (low + high) / 2;
    return candidate->sample_count >= MIN_SAMPLES ||
           (candidate->sample_count > 0 && fabs(candidate->log_time - screened) < SAME_SPEED &&
            high - low < SAME_SPEED);
}

static void update_ranking(struct scheduler *scheduler)
{
    scheduler->top_candidate = NO_INDEX;
    for (int i = 0; i < scheduler->candidate_count; i++) {
        if (is_ranked(&scheduler->candidates[i]))
            update_log_time(scheduler, &scheduler->candidates[i]);
        offer_top_candidate(scheduler, i);
    }
    int top = scheduler->top_candidate, current = scheduler->calibration_candidate;
    if (current == NO_INDEX)
        return;
    if (!is_ranked(&scheduler->candidates[current]) ||
        (is_calibration_candidate_slow(scheduler) &&
         is_log_time_reliable(scheduler, &scheduler->candidates[top])))
        set_calibration_candidate(scheduler, top);
}

/* The standard deviation of one sample, pooled over all candidates. */
static double estimate_noise(const struct scheduler *scheduler)
{
    double deviation_sum = PRIOR_NOISE * (double)PRIOR_NOISE_WEIGHT;
    int degrees_of_freedom = PRIOR_NOISE_WEIGHT;
    for (int i = 0; i < scheduler->candidate_count; i++) {
        const struct candidate *candidate = &scheduler->candidates[i];
        for (int j = 0; j < candidate->sample_count; j++) /* sigma is 1.25 mean deviations */
            deviation_sum +=
                1.25 * fmin(fabs(candidate->samples[j] - candidate->log_time), OUTLIER_DEVIATION);
        degrees_of_freedom += MAX(candidate->sample_count - 1, 0);
    }
    return deviation_sum / degrees_of_freedom;
}

static int count_top_samples(const struct scheduler *scheduler)
{
    double seconds = exp(scheduler->candidates[scheduler->top_candidate].log_time +
                         scheduler->default_log_slowdown);
    seconds = estimate_job_seconds(scheduler, JOB_TIMING, seconds);
    return (int)fmin(fmax(TOP_CANDIDATE_SECONDS / seconds, MIN_SAMPLES), TOP_SAMPLES_MAX);
}

/* The variance of its log_time, in units of one sample's. */
static double get_relative_variance(const struct scheduler *scheduler, int index)
{
    return index == scheduler->calibration_candidate
               ? 0
               : 1.2 / MAX(scheduler->candidates[index].sample_count, 1);
}

static bool is_budget_spent(const struct scheduler *scheduler)
{
    double seconds =
        fmin(scheduler->candidate_count * CANDIDATE_BUDGET_SECONDS, BATCH_BUDGET_SECONDS);
    return scheduler->timing_seconds > fmax(seconds, scheduler->screening_seconds);
}

/* The sample count at which to compare it with the top candidate again, or 0 if that is settled. */
static int choose_sample_target(const struct scheduler *scheduler, int index, double noise)
{
    const struct candidate *candidate = &scheduler->candidates[index];
    int count = candidate->sample_count, top = scheduler->top_candidate;
    double gap = candidate->optimistic_log_time - scheduler->candidates[top].log_time;
    if (count < MIN_SAMPLES && index != scheduler->calibration_candidate) {
        if (gap > fmax(SCREENING_Z_SCORE * noise, count ? TOLERANCE : SCREENING_MARGIN))
            return 0;
        /* Spare devices take all samples at once; a single one stops as early as it can. */
        double margin =
            scheduler->connected_count >= PARALLEL_DEVICES ? SCREENING_MARGIN : TOLERANCE;
        return candidate->log_time - scheduler->candidates[top].log_time < margin ? MIN_SAMPLES
                                                                                  : count + 1;
    }
    double error = noise * sqrt(get_relative_variance(scheduler, index) +
                                get_relative_variance(scheduler, top));
    if (gap + TOLERANCE > RANKING_Z_SCORE * error || is_budget_spent(scheduler))
        return 0;
    if (index == scheduler->calibration_candidate)
        count = scheduler->candidates[top].sample_count;
    return MIN(count + MAX(count / 2, MIN_SAMPLES), SAMPLES_MAX);
}

void update_sample_targets(struct scheduler *scheduler)
{
    if (!scheduler->are_targets_stale)
        return;
    scheduler->are_targets_stale = scheduler->is_ranking_stale = false;
    update_ranking(scheduler);
    int top = scheduler->top_candidate;
    if (top == NO_INDEX)
        return;
    double noise = estimate_noise(scheduler);
    int top_target = count_top_samples(scheduler);
    for (int i = 0; i < scheduler->candidate_count; i++) {
        struct candidate *candidate = &scheduler->candidates[i];
        int target =
            is_ranked(candidate) && i != top ? choose_sample_target(scheduler, i, noise) : 0;
        top_target = MAX(top_target, target);
        candidate->target_sample_count =
            i == scheduler->baseline ? MAX(target, MIN_SAMPLES) : target;
    }
    scheduler->candidates[top].target_sample_count = top_target;
    scheduler->candidates[scheduler->calibration_candidate].target_sample_count = 0;
}

static bool has_baseline(const struct scheduler *scheduler)
{
    return scheduler->baseline != NO_INDEX &&
           is_ranked(&scheduler->candidates[scheduler->baseline]);
}

/* Without a baseline, the calibrations alone convert relative times to seconds. */
int count_missing_calibrations(const struct scheduler *scheduler)
{
    if (scheduler->top_candidate == NO_INDEX || has_baseline(scheduler))
        return 0;
    return MAX(count_top_samples(scheduler) - scheduler->calibration_count -
                   scheduler->queued_calibration_count,
               0);
}

static double compute_median_slowdown(const struct device *device)
{
    double sorted[CALIBRATIONS_KEPT];
    int count = MIN(device->calibration_count, CALIBRATIONS_KEPT);
    for (int i = 0; i < count; i++)
        insert_sorted(sorted, i, device->calibrations[i]);
    return count ? sorted[(count - 1) / 2] : NAN;
}

/* The typical slowdown of the fastest devices. The minimum alone would be biased by noise. */
static double compute_fast_slowdown(const struct scheduler *scheduler)
{
    double minimum = NAN, sum = 0, weight_sum = 0;
    for (int i = 0; i < scheduler->device_count; i++)
        minimum = fmin(minimum, compute_median_slowdown(&scheduler->devices[i]));
    for (int i = 0; i < scheduler->device_count; i++) {
        double median = compute_median_slowdown(&scheduler->devices[i]);
        if (median <= minimum + SAME_SPEED) {
            sum += median * scheduler->devices[i].calibration_count;
            weight_sum += scheduler->devices[i].calibration_count;
        }
    }
    return sum / weight_sum;
}

/* Returns by how much this batch's fastest device is known to be slower than an absent one. */
static double update_priors(struct scheduler *scheduler, double fast_slowdown)
{
    double offset = INFINITY;
    for (int i = 0; i < scheduler->device_count; i++)
        if (scheduler->devices[i].calibration_count)
            offset = fmin(offset, scheduler->devices[i].prior_log_slowdown);
    for (int i = 0; i < scheduler->device_count; i++) {
        struct device *device = &scheduler->devices[i];
        double relative = compute_median_slowdown(device) - fast_slowdown + offset;
        if (device->calibration_count)
            device->prior_log_slowdown = relative > SLOW_DEVICE ? relative : 0;
    }
    return offset;
}

static double compute_final_log_time(const struct scheduler *scheduler,
                                     const struct candidate *candidate, double fast_slowdown)
{
    if (candidate->sample_count || candidate->screening.device == NO_INDEX)
        return candidate->log_time;
    /* The lower slowdown never flatters it. A small correction would mostly add noise. */
    double low, high;
    get_slowdown_range(scheduler, &candidate->screening, &low, &high);
    return candidate->screening.log_seconds -
           (fabs(low - fast_slowdown) < SAME_SPEED ? fast_slowdown : low);
}

void compute_recorded_seconds(struct scheduler *scheduler)
{
    if (scheduler->top_candidate == NO_INDEX)
        return;
    const struct candidate *top = &scheduler->candidates[scheduler->top_candidate];
    double fast_slowdown = compute_fast_slowdown(scheduler);
    double log_scale = fast_slowdown - update_priors(scheduler, fast_slowdown);
    if (has_baseline(scheduler))
        log_scale =
            log(scheduler->baseline_seconds) - scheduler->candidates[scheduler->baseline].log_time;
    for (int i = 0; i < scheduler->candidate_count; i++) {
        struct candidate *candidate = &scheduler->candidates[i];
        if (i == scheduler->baseline || !is_ranked(candidate))
            continue;
        double log_time = compute_final_log_time(scheduler, candidate, fast_slowdown);
        candidate->recorded_seconds =
            exp(log_scale + fmax(log_time, top->log_time + (candidate == top ? 0 : 1e-6)));
    }
}
