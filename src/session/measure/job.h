/* One request's task and signature, validated against each other. */
#pragma once

#include "protocol/tvm/measure.h"
#include "runtime/object.h"
#include "session/measure/test_data.h"

struct job_argument {
    DLTensor descriptor; /* without data */
    struct layout layout;
    uint64_t signature_hash;
};

struct job {
    struct measure_request request;
    struct span task, signature; /* borrowed, and aligned to 8 bytes */
    struct task_header header;
    struct job_argument *arguments;
    uint32_t first_set, end_set; /* the data sets that one process runs */
};

/* Fills in `header` and `arguments`. The caller frees `arguments`, also after a failure. */
int parse_job(struct job *job);

static inline const struct task_entry *get_task_entry(const struct job *job, size_t set,
                                                      size_t index)
{
    const struct task_entry *entries = (const void *)(job->task.data + sizeof job->header);
    return &entries[set * job->header.argument_count + index];
}

/* Detects accidental changes only. */
uint64_t hash_bytes(const void *data, size_t size);
