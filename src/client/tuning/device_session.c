/* Calls the device's measurement functions, and tracks which modules it has cached. */
#include "client/tuning/device_session.h"

#include "base/error.h"

#include <stdio.h>

/* The server takes the device back from a suspended tuner after this long. */
constexpr double IDLE_TIMEOUT = 5;
constexpr double CONNECT_TIMEOUT = 10;
/* A larger task is sent only if the device reports that it lacks it. */
constexpr size_t UNREQUESTED_TASK_SIZE_MAX = KIB(64);

int device_session_open(struct device_session *session, const struct lease_grant *grant,
                        const struct measurer_options *options, const struct batch_request *request)
{
    *session =
        (struct device_session){.options = options,
                                .request = request,
                                .needs_task = request->task.size <= UNREQUESTED_TASK_SIZE_MAX};
    return session_client_open(
        &session->client, &grant->server,
        &(struct session_options){grant->match_key, CONNECT_TIMEOUT,
                                  .idle_timeout = IDLE_TIMEOUT + options->cooldown_seconds});
}

void device_session_close(struct device_session *session)
{
    session_client_close(&session->client);
}

static const char *get_function_name(const struct device_session *session)
{
    const char *name = session->request->query_function;
    return name ? name : MEASURE_FUNCTION_NAME;
}

static int find_functions(struct device_session *session)
{
    if (session_client_send(&session->client, CODE_GET_GLOBAL,
                            &TEXT_VALUE(MEASURE_HOST_FUNCTION_NAME), 1) < 0)
        return -1;
    return session_client_send(&session->client, CODE_GET_GLOBAL,
                               &TEXT_VALUE(get_function_name(session)), 1);
}

static int get_bytes(const struct session_reply *reply, struct span *bytes)
{
    if (reply->value.type != TYPE_SPAN)
        return fail("the server returned a value of type %d in place of bytes", reply->value.type);
    *bytes = *reply->value.span;
    return 0;
}

static int handle_opening_reply(struct device_session *session, const struct session_reply *reply)
{
    uint64_t handle = reply->value.type == TYPE_POINTER ? (uint64_t)reply->value.integer : 0;
    struct span bytes;
    switch (session->phase) {
    case PHASE_FINDING_DESCRIBE:
        session->describe_function = handle;
        return 0;
    case PHASE_FINDING_FUNCTION:
        session->function = handle;
        session->is_unsupported = !handle || !session->describe_function;
        if (session->is_unsupported)
            return fail("the server has no function %s: rpcstack.tuning needs rpcstack's own "
                        "server, so run `rpcstack server` there, in release 0.3.0 or later",
                        get_function_name(session));
        return session_client_send_call(&session->client, session->describe_function, nullptr, 0);
    default:
        return get_bytes(reply, &bytes) < 0
                   ? -1
                   : measure_decode_host(bytes.data, bytes.size, &session->host);
    }
}

int device_session_advance_opening(struct device_session *session)
{
    for (; session->phase != PHASE_READY; session->phase++) {
        struct session_reply reply;
        bool is_opening = session->phase == PHASE_OPENING;
        int status = is_opening ? session_client_advance_opening(&session->client)
                                : session_client_receive(&session->client, &reply);
        if (status <= 0)
            return status;
        if ((is_opening ? find_functions(session) : handle_opening_reply(session, &reply)) < 0)
            return -1;
    }
    return 1;
}

/* Mirrors the device's cache of the most recently used modules. Returns whether it was a hit. */
static bool use_cached_module(struct device_session *session, int candidate)
{
    int position = 0;
    while (position < session->cached_module_count &&
           session->cached_modules[position] != candidate)
        position++;
    bool is_cached = position < session->cached_module_count;
    position = MIN(position, MEASURE_MODULE_CACHE_COUNT - 1);
    session->cached_module_count = MAX(session->cached_module_count, position + 1);
    memmove(session->cached_modules + 1, session->cached_modules, (size_t)position * sizeof(int));
    session->cached_modules[0] = candidate;
    return is_cached;
}

static struct measure_request create_request(const struct device_session *session,
                                             const struct job *job)
{
    const struct measurer_options *options = session->options;
    struct measure_request request = {.module_id = (uint64_t)job->candidate + 1,
                                      .task_id = session->request->task_id,
                                      .timeout_seconds = options->timeout_seconds,
                                      .device_type = session->request->device_type,
                                      .flushes_cache = options->flushes_cache,
                                      .needs_fresh_process = job->needs_fresh_process};
    snprintf(request.module_suffix, sizeof request.module_suffix, "%s",
             session->request->candidates[job->candidate].module_suffix);
    if (job->kind == JOB_SCREENING) {
        request.mode = MEASURE_SCREEN;
        request.best_seconds = job->expected_seconds;
        return request;
    }
    request.mode = MEASURE_TIME;
    request.expected_seconds = job->expected_seconds;
    request.min_sample_seconds = options->min_sample_seconds;
    request.min_call_count = options->min_call_count;
    request.min_sample_count = options->min_sample_count;
    return request;
}

int device_session_send_job(struct device_session *session, const struct job *job)
{
    const struct batch_candidate *candidate = &session->request->candidates[job->candidate];
    struct measure_request request = create_request(session, job);
    char encoded[MEASURE_REQUEST_SIZE];
    measure_encode_request(&request, encoded);
    struct span empty = {"", 0};
    struct span spans[] = {{encoded, sizeof encoded},
                           candidate->signature,
                           use_cached_module(session, job->candidate) ? empty : candidate->module,
                           session->needs_task ? session->request->task : empty};
    struct value arguments[COUNT(spans)];
    for (size_t i = 0; i < COUNT(spans); i++)
        arguments[i] = (struct value){TYPE_SPAN, .span = &spans[i]};
    session->needs_task = false;
    session->pending_reply_count++;
    return session_client_send_call(&session->client, session->function, arguments,
                                    COUNT(arguments));
}

int device_session_receive(struct device_session *session, struct measure_reply *reply)
{
    for (;; session->stale_reply_count--) {
        struct session_reply packet;
        struct span bytes;
        int status = session_client_receive(&session->client, &packet);
        if (status <= 0)
            return status;
        if (session->pending_reply_count-- == 0)
            return fail("the server sent a reply without a request");
        if (session->stale_reply_count == 0)
            return get_bytes(&packet, &bytes) < 0 ||
                           measure_decode_reply(bytes.data, bytes.size, reply) < 0
                       ? -1
                       : 1;
    }
}

void device_session_restart_jobs(struct device_session *session, enum measure_outcome outcome)
{
    session->stale_reply_count = session->pending_reply_count;
    session->needs_task = outcome == MEASURE_TASK_MISSING;
    session->cached_module_count = 0;
}
