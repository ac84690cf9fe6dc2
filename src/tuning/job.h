/* What the measurement scheduler asks of a device, and what the device reports. */
#pragma once

enum job_kind {
    JOB_SCREENING,   /* check a candidate's output and time it roughly */
    JOB_CALIBRATION, /* time the calibration candidate, which gives the device's current speed */
    JOB_TIMING,      /* time a candidate right after a calibration */
};

struct job {
    enum job_kind kind;
    int candidate;
    /* On this device: the best time so far for a screening, else the candidate's. 0 if unknown. */
    double expected_seconds;
    bool needs_fresh_process;
};

enum job_outcome { JOB_PASSED, JOB_FAILED, JOB_WRONG_RESULT };

enum { NO_OUTPUT_CLASS = -1 };

struct job_result {
    enum job_outcome outcome;  /* the device has confirmed any failure in a fresh process */
    const char *error_message; /* borrowed; for any outcome but JOB_PASSED */
    double seconds;
    bool is_disturbed;
    bool is_isolated; /* the job ran in its own process, so no other job can have affected it */
    /*
     * For a screening without a reference: a small index that is equal for equal outputs, on which
     * the candidates vote. Otherwise NO_OUTPUT_CLASS.
     */
    int output_class;
};
