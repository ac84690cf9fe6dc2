/*
 * The two session functions that a tuner calls, as C types for both ends. Nothing here allocates or
 * exits. Every supported processor is little-endian, so structures without padding are the
 * encoding.
 */
#pragma once

#include "base/util.h"

/*
 * Takes four byte strings: an encoded request, the candidate's signature, its module, and its task
 * (measure_task.h has the formats of the signature and the task). Returns an encoded reply. The
 * module and the task are empty if the device should still have them. Calls may be pipelined, and
 * no outcome ends the session.
 */
#define MEASURE_FUNCTION_NAME "rpcstack.measure_candidate"
/* Takes no arguments, and returns an encoded measure_host. */
#define MEASURE_HOST_FUNCTION_NAME "rpcstack.describe_host"

enum {
    MEASURE_MODULE_CACHE_COUNT = 16, /* a session keeps the most recently used modules */
    MEASURE_MESSAGE_SIZE = 2048,
    MEASURE_SUMMARY_SIZE = 4096,
    MEASURE_CPU_COUNT = 1024,
};

enum measure_mode : uint32_t {
    MEASURE_SCREEN, /* check the outputs, then time */
    MEASURE_TIME,   /* only time */
};

struct measure_request {
    uint64_t module_id;        /* unique within the session */
    uint64_t task_id;          /* a hash of the task, since devices keep tasks between sessions */
    double timeout_seconds;    /* for loading, and for each sample; 0 means none */
    double best_seconds;       /* screening stops early for a much slower candidate; 0 if unknown */
    double expected_seconds;   /* of one call; 0 if unknown */
    double min_sample_seconds; /* the device raises it to at least 0.5 ms */
    uint32_t min_call_count;   /* in each sample */
    uint32_t min_sample_count;
    enum measure_mode mode;
    int32_t device_type; /* a DLDeviceType */
    bool flushes_cache;
    bool needs_fresh_process; /* as every request for a CPU has anyway */
    char module_suffix[14];   /* such as ".tar" */
};

enum measure_outcome : uint32_t {
    MEASURE_OK,
    /* The candidate's failures. Each was seen in a process that had run no other candidate. */
    MEASURE_LOAD_FAILED,
    MEASURE_KERNEL_ERROR,
    MEASURE_CRASHED,
    MEASURE_TIMED_OUT,
    MEASURE_WRONG_RESULT,
    /* The device lacks memory, disk space, processes or the requested type of device. */
    MEASURE_DEVICE_ERROR,
    /* Repeat the request with that byte string. The device has kept the other one. */
    MEASURE_MODULE_MISSING,
    MEASURE_TASK_MISSING,
    MEASURE_INVALID_REQUEST,
    MEASURE_OUTCOME_COUNT,
};

struct measure_reply {
    enum measure_outcome outcome;
    double seconds; /* of one call: the minimum over the samples */
    uint32_t sample_count;
    bool is_disturbed;                  /* other load affected every sample */
    bool is_isolated;                   /* the process had run no other candidate */
    uint32_t summary_size;              /* 0 unless a task without a reference was screened */
    char message[MEASURE_MESSAGE_SIZE]; /* for the user, unless the outcome is MEASURE_OK */
    char summary[MEASURE_SUMMARY_SIZE]; /* for tuning/comparison.h */
};

struct measure_host {
    char boot_id[40];
    int32_t server_pid;
    uint8_t cpu_mask[MEASURE_CPU_COUNT / 8]; /* CPU n is bit n % 8 of byte n / 8 */
};

enum {
    MEASURE_REQUEST_SIZE = sizeof(struct measure_request),
    MEASURE_HOST_SIZE = sizeof(struct measure_host),
    MEASURE_REPLY_SIZE_MAX = sizeof(struct measure_reply),
};

/* The decoders fail on malformed bytes. */
void measure_encode_request(const struct measure_request *request,
                            char bytes[static MEASURE_REQUEST_SIZE]);
int measure_decode_request(const void *bytes, size_t size, struct measure_request *request);
/* Returns the encoded size. */
size_t measure_encode_reply(const struct measure_reply *reply,
                            char bytes[static MEASURE_REPLY_SIZE_MAX]);
int measure_decode_reply(const void *bytes, size_t size, struct measure_reply *reply);
void measure_encode_host(const struct measure_host *host, char bytes[static MEASURE_HOST_SIZE]);
int measure_decode_host(const void *bytes, size_t size, struct measure_host *host);
