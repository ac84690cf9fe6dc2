/*
 * The process that runs uploaded code. It starts before its session, opens a runtime, reports that
 * it is ready or has failed, and then waits for its client.
 */
#pragma once

#include "base/strings.h"
#include "os/process.h"
#include "runtime/installed/locate.h"

extern const struct entry worker_entry;

/* What a server sends to its worker. All pointers are borrowed. */
struct worker_options {
    /* Sent again with the session, because TVM may have been installed meanwhile. */
    const struct installations *runtimes;
    const char *libraries;
    const char *id, *work_directory, *data_directory;
    bool is_retained, retains_all_files;
};

int worker_prepare(int channel, const struct worker_options *options, int shared_file);
int worker_serve(int channel, const struct worker_options *options, int client);
