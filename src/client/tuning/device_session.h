/* One leased device's session: opens it, sends measurement jobs, and returns their replies. */
#pragma once

#include "client/session/session_client.h"
#include "client/tracker/messages.h"
#include "client/tuning/batch_request.h"
#include "protocol/tvm/measure.h"
#include "tuning/job.h"

enum device_session_phase {
    PHASE_OPENING,
    PHASE_FINDING_DESCRIBE,
    PHASE_FINDING_FUNCTION,
    PHASE_DESCRIBING,
    PHASE_READY,
};

struct device_session {
    struct session_client client;
    const struct measurer_options *options;
    const struct batch_request *request;
    enum device_session_phase phase;
    bool is_unsupported; /* opening failed because the server lacks the functions */
    struct measure_host host;
    uint64_t describe_function, function;

    int cached_modules[MEASURE_MODULE_CACHE_COUNT], cached_module_count; /* most recent first */
    bool needs_task;
    int pending_reply_count, stale_reply_count;
};

/* Starts connecting. The session must be closed even if this fails. */
int device_session_open(struct device_session *session, const struct lease_grant *grant,
                        const struct measurer_options *options,
                        const struct batch_request *request);
void device_session_close(struct device_session *session);
/* Parses the transport's input. Returns 1 once `host` is known, 0 until then, or -1. */
int device_session_advance_opening(struct device_session *session);

int device_session_send_job(struct device_session *session, const struct job *job);
/* Returns 1, 0 if no reply is complete, or -1. */
int device_session_receive(struct device_session *session, struct measure_reply *reply);
/* After a reply that a module or the task is missing: all unanswered jobs are to be sent again. */
void device_session_restart_jobs(struct device_session *session, enum measure_outcome outcome);
