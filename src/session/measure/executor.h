/*
 * The forked process that runs candidates. On a CPU each candidate has its own. A GPU's driver does
 * not survive fork() and takes long to start, so there one executor serves until a candidate fails.
 * The worker never touches a GPU, and so can always fork another.
 */
#pragma once

#include "os/workdir.h"
#include "session/measure/candidate.h"

/* All zero is one that has not started. */
struct executor {
    pid_t pid; /* 0 once reaped */
    int channel, process_fd;
    struct executor_report *report;
    struct arguments arguments;
    struct workdir directory;
    struct module_file module_file;
    bool is_runtime_warm;
};

/*
 * Runs the job's data sets from `first_set` to `end_set`, and leaves the result in
 * executor->report. A running executor must have been started with the same task and type of
 * device.
 */
int executor_run(struct executor *executor, struct session *session, const struct job *job,
                 struct span module);
/* Also ends every process that a candidate started. Returns the executor's wait status. */
int executor_stop(struct executor *executor);
