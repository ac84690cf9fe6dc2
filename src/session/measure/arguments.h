/*
 * The tensors that candidates run on. On a CPU the worker fills the inputs, and each forked
 * executor shares them read-only and alone touches the outputs. On any other device, the executor
 * has all.
 */
#pragma once

#include "runtime/runtime.h"
#include "session/measure/job.h"

/* All zero is an empty one. */
struct arguments {
    struct argument_buffer *buffers; /* `slot_count` data sets of `argument_count` */
    size_t argument_count, slot_count;
    struct value *values; /* of the selected set */
    void *host_copy;
};

/* How many data sets can be in memory together. Large ones take turns, so that only one is. */
uint32_t count_resident_sets(const struct job *job);

/* Allocates the tensors of the job's data sets, and fills the inputs that have changed. */
int arguments_prepare(struct arguments *arguments, const struct runtime *runtime,
                      const struct job *job);
/* In the executor: points `values` at a data set, and resets its outputs. */
int arguments_select_set(struct arguments *arguments, const struct runtime *runtime,
                         const struct job *job, uint32_t set);
/* Returns the selected set's argument in host memory, valid until the next call, or nullptr. */
const void *arguments_read(struct arguments *arguments, const struct runtime *runtime,
                           size_t index);
/* Whether `contents`, from arguments_read(), differs from what an ARGUMENT_UNKNOWN was given. */
bool arguments_is_modified(const struct arguments *arguments, size_t index, const void *contents);

/* Fails if a call wrote just outside an argument, where alignment leaves no room for a guard page.
 */
int arguments_check_padding(const struct arguments *arguments);
/* Says which argument an invalid access at `address` was in or next to, or returns nullptr. */
char *arguments_explain_fault(const struct arguments *arguments, uintptr_t address);
void arguments_clear(struct arguments *arguments);
