/* Compares an output with its reference, or summarises it if there is none. */
#pragma once

#include "session/measure/job.h"

/* Fails with a description of the first element that is outside its tolerance. */
int check_output(const struct job *job, uint32_t set, size_t index, const void *contents);
void summarise_output(const struct job *job, size_t index, const void *contents,
                      struct output_summary *summary);
