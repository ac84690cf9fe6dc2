/*
 * Decides whether a failure is the candidate's or the device's.
 *
 * A failed candidate is retried on another device. If it passes there, the first device is faulty
 * and is excluded from the batch. Otherwise the error is the candidate's.
 */
#pragma once

#include "tuning/batch_state.h"

bool has_failed_on(const struct candidate *candidate, int device_index);
/* Whether the device may screen this pending candidate. */
bool can_screen(const struct scheduler *scheduler, int device_index,
                const struct candidate *candidate);

void attribute_result(struct scheduler *scheduler, int device_index, const struct job *job,
                      const struct job_result *result, double time);
/* The device was lost while it ran the candidate. */
void attribute_loss(struct scheduler *scheduler, int device_index, int candidate_index,
                    const char *error_message, double time);

/* Holds the vote on outputs, and fails candidates for which no other device can be expected. */
void settle_failures(struct scheduler *scheduler, double time);
/* Call it last: fails all candidates if no output class has a plurality. */
void reject_tied_vote(struct scheduler *scheduler);
