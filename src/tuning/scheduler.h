/*
 * Decides what each device measures next in one batch, and which times are recorded. It does no
 * I/O and reads no clock: the caller passes events and the time in seconds.
 *
 * Every candidate is screened once, on any device. Those that may be the fastest are then timed in
 * rounds, each of which begins with a calibration, until the ranking at the top is certain.
 */
#pragma once

#include "tuning/job.h"

struct scheduler;

struct scheduler_options {
    int candidate_count;
    /*
     * If positive, the candidate with index candidate_count is the baseline: the best kernel of
     * earlier batches, with this recorded time. The batch's times are scaled to match it.
     */
    double baseline_seconds;
    int lease_limit;
    double grace_period; /* how long a failure on an unproven device waits for another device */
    /* A timing takes at least this long, and at least this many calls. */
    double min_timing_seconds, min_timing_call_count;
    bool has_cooldown; /* a device pauses between assignments, so each has only one screening */
};

/* Returns nullptr if memory is out. */
struct scheduler *scheduler_create(const struct scheduler_options *options);
void scheduler_destroy(struct scheduler *scheduler);

/* Returns the next index, counting from 0, or -1. `relative_time` is 1 for an unknown device. */
int scheduler_add_device(struct scheduler *scheduler, double relative_time);
/* The number of devices in service. Until it is set, other devices are assumed to exist. */
void scheduler_set_farm_size(struct scheduler *scheduler, int device_count);

void scheduler_connect(struct scheduler *scheduler, int device_index, double time);
/* Requeues the device's jobs. `loss_message` is nullptr if the caller ended the session. */
void scheduler_disconnect(struct scheduler *scheduler, int device_index, const char *loss_message,
                          double time);

/* Call it after events and a few times a second. Returns whether the batch is finished. */
bool scheduler_update(struct scheduler *scheduler, double time);
/* How many leases should be requested or connecting, beyond the connected devices. */
int scheduler_count_needed_leases(const struct scheduler *scheduler);
/* Whether a candidate is waiting to be screened again. */
bool scheduler_has_retries(const struct scheduler *scheduler);

/* Withdraw all lease requests first, or one of them would get the device before another tuner. */
enum { SCHEDULER_RELEASE = -1 };
/* For an idle device. Returns the number of jobs it now has, to run in order, or SCHEDULER_RELEASE.
 */
int scheduler_assign(struct scheduler *scheduler, int device_index, double time);
/* The device's unfinished job at `position`, or nullptr. */
const struct job *scheduler_get_job(const struct scheduler *scheduler, int device_index,
                                    int position);
/* Finishes the job at position 0. */
void scheduler_report(struct scheduler *scheduler, int device_index,
                      const struct job_result *result, double time);

/* These are for a finished batch. A failed candidate's time is 0, and it has an error. */
double scheduler_get_seconds(const struct scheduler *scheduler, int candidate_index);
const char *scheduler_get_error(const struct scheduler *scheduler, int candidate_index);
/* Against the fastest device; for scheduler_add_device() in the next batch. */
double scheduler_get_relative_time(const struct scheduler *scheduler, int device_index);
/* The error for which the device is excluded, or nullptr. */
const char *scheduler_get_device_fault(const struct scheduler *scheduler, int device_index);
