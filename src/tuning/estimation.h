/*
 * Estimates candidates' times on devices whose speeds differ and drift.
 *
 * One candidate is the calibration candidate. Its time on a device gives that device's current
 * slowdown, which is subtracted from the measurements taken just before and after it.
 */
#pragma once

#include "tuning/batch_state.h"

/* The latest calibration, or a guess from earlier batches. */
double estimate_log_slowdown(const struct scheduler *scheduler, const struct device *device);
/* The approximate device time that a job takes for a kernel of `seconds`. */
double estimate_job_seconds(const struct scheduler *scheduler, enum job_kind kind, double seconds);

void record_screening(struct scheduler *scheduler, int device_index, int candidate_index,
                      const struct job_result *result);
void record_calibration(struct scheduler *scheduler, int device_index,
                        const struct queued_job *queued, double seconds);
void record_timing(struct scheduler *scheduler, int device_index, const struct queued_job *queued,
                   double seconds);

/* Whether calibrating with the top candidate would take much less time. */
bool is_calibration_candidate_slow(const struct scheduler *scheduler);
/* Updates top_candidate, calibration_candidate and each target_sample_count. */
void update_sample_targets(struct scheduler *scheduler);
int count_missing_calibrations(const struct scheduler *scheduler);

/* Sets each candidate's recorded_seconds, and updates each device's prior_log_slowdown. */
void compute_recorded_seconds(struct scheduler *scheduler);
