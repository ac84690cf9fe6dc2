/*
 * The state that the scheduler's files share.
 *
 * Times are natural logarithms, so that a device's speed is an additive term:
 * log(seconds) = candidate.log_time + device.log_slowdown + noise.
 */
#pragma once

#include "tuning/job.h"

enum {
    NO_INDEX = -1,
    FAILURES_MAX = 8,
    SAMPLES_MAX = 48,
    CALIBRATIONS_KEPT = 15,
    QUEUED_JOBS_MAX = 32,
    FARM_SIZE_UNKNOWN = 1 << 30,
};

enum candidate_state { CANDIDATE_PENDING, CANDIDATE_RUNNING, CANDIDATE_PASSED, CANDIDATE_FAILED };

struct screening {
    int device;
    double log_seconds;
    double log_slowdown_before, log_slowdown_after; /* from the adjacent calibrations, or NAN */
    bool is_disturbed;
};

struct candidate {
    enum candidate_state state;

    /* Failure attribution. */
    int failed_devices[FAILURES_MAX], failure_count;
    double failure_time;
    char *error_message;
    bool had_wrong_result;
    int pass_count; /* since the last failure */
    int passed_device, output_class;
    bool needs_fresh_process, was_isolated; /* for its next screening, and in its latest one */
    int consecutive_loss_count, lost_device;
    double loss_time;

    /* Estimation. */
    bool is_timed;
    struct screening screening;
    double
        samples[SAMPLES_MAX]; /* of log_time, sorted, against the current calibration candidate */
    int sample_count, queued_sample_count, target_sample_count;
    double log_time, optimistic_log_time, recorded_seconds;
};

struct queued_job {
    struct job job;
    int calibration_generation;
    double calibration_log_time;
};

struct device {
    bool is_connected;
    struct queued_job jobs[QUEUED_JOBS_MAX];
    int next_job, job_count;
    double last_activity_time;

    /* Failure attribution. */
    bool has_passed, has_failed;
    int fault_candidate; /* that it failed and another device ran; the device is then excluded */
    char *error_message;

    /* Estimation. */
    double prior_log_slowdown; /* against the fastest device, in earlier batches */
    double log_slowdown;       /* the latest calibration, or NAN */
    double calibrations[CALIBRATIONS_KEPT];
    int calibration_count;
    bool has_calibration_failed;
    int uncalibrated_screening_count; /* since the latest calibration */
    double uncalibrated_seconds;
};

struct scheduler {
    struct candidate *candidates;
    int candidate_count;     /* the baseline included */
    int baseline;            /* the last candidate, or NO_INDEX */
    double baseline_seconds; /* its recorded time */
    int first_unstarted, pending_count, running_count, queued_job_count;

    struct device *devices;
    int device_count, connected_count;
    int farm_size; /* devices in service according to the tracker */
    int lease_limit;
    bool has_cooldown;
    double grace_period, last_usable_time;

    int accepted_output_class, vote_count;
    bool has_output_classes, is_finished;

    int calibration_candidate, calibration_generation;
    int calibration_count, queued_calibration_count; /* of this generation */
    double default_log_slowdown;                     /* of a fast device without a calibration */
    int top_candidate;
    bool is_ranking_stale; /* by more than a screening, which updates top_candidate itself */
    bool are_targets_stale, are_rounds_due;
    double min_timing_seconds, min_timing_call_count;
    double screening_seconds, timing_seconds;
};

static inline bool is_usable(const struct device *device)
{
    return device->is_connected && device->fault_candidate == NO_INDEX;
}

static inline int count_unstarted(const struct scheduler *scheduler)
{
    return scheduler->candidate_count - (scheduler->baseline != NO_INDEX) -
           scheduler->first_unstarted;
}

/* Pending candidates that have been assigned before. */
static inline int count_retries(const struct scheduler *scheduler)
{
    return scheduler->pending_count - count_unstarted(scheduler);
}

static inline void set_candidate_state(struct scheduler *scheduler, struct candidate *candidate,
                                       enum candidate_state state)
{
    scheduler->pending_count +=
        (state == CANDIDATE_PENDING) - (candidate->state == CANDIDATE_PENDING);
    scheduler->running_count +=
        (state == CANDIDATE_RUNNING) - (candidate->state == CANDIDATE_RUNNING);
    scheduler->are_targets_stale = true;
    scheduler->is_ranking_stale |= state == CANDIDATE_FAILED && candidate->is_timed;
    candidate->state = state;
}
