/* Answers a tuner's requests. Every failure is an outcome, so that the session continues. */
#include "session/measure/functions.h"

#include "base/error.h"
#include "os/cpus.h"
#include "session/measure/cache.h"
#include "session/measure/executor.h"

#include <stdio.h>

static_assert((int)CPUS_MAX == (int)MEASURE_CPU_COUNT);

/* A worker serves one session. */
static struct {
    struct module_cache modules;
    struct mapped_task task;
    struct executor executor;
    int32_t device_type; /* of the last request */
} measuring;

static void reject_request(enum measure_outcome outcome, struct measure_reply *reply)
{
    *reply = (struct measure_reply){outcome};
    snprintf(reply->message, sizeof reply->message, "%s", get_error_message());
}

static void run_data_sets(struct session *session, struct job *job, struct span module,
                          struct measure_reply *reply)
{
    uint32_t timed_count = job->header.timed_set_count, resident_count = count_resident_sets(job);
    uint32_t set_count = job->request.mode == MEASURE_SCREEN ? job->header.set_count : timed_count;
    bool is_isolated = !measuring.executor.pid;
    *reply = (struct measure_reply){};
    for (job->first_set = 0; job->first_set < set_count; job->first_set = job->end_set) {
        job->end_set = MIN(job->first_set + resident_count, set_count);
        if (executor_run(&measuring.executor, session, job, module) < 0) {
            reject_request(MEASURE_DEVICE_ERROR, reply);
            break;
        }
        const struct measure_reply *part = &measuring.executor.report->reply;
        if (job->first_set == 0 || part->outcome != MEASURE_OK) {
            *reply = *part;
        } else {
            reply->seconds += part->seconds;
            reply->sample_count += part->sample_count;
            reply->is_disturbed |= part->is_disturbed;
        }
        if (reply->outcome != MEASURE_OK || measuring.executor.report->is_pruned)
            break;
    }
    reply->seconds /= timed_count;
    reply->is_isolated = is_isolated;
}

static void run_job(struct session *session, struct job *job, struct span module,
                    struct measure_reply *reply)
{
    run_data_sets(session, job, module, reply);
    if (reply->outcome != MEASURE_OK && !reply->is_isolated) {
        executor_stop(&measuring.executor); /* an earlier candidate may have damaged it */
        run_data_sets(session, job, module, reply);
    }
    /* The server quarantines a device that loads nothing. */
    if (reply->outcome == MEASURE_LOAD_FAILED) {
        session->shared->failed_loads++;
        snprintf(session->shared->last_error, sizeof session->shared->last_error, "%.255s",
                 reply->message);
    } else if (reply->outcome != MEASURE_DEVICE_ERROR) {
        session->shared->loads++;
    }
}

static enum measure_outcome receive_job(const struct session *session, const struct value *args,
                                        struct job *job, struct span *module)
{
    const struct measure_request *request = &job->request;
    if (measure_decode_request(args[0].span->data, args[0].span->size, &job->request) < 0)
        return MEASURE_INVALID_REQUEST;
    bool is_new_task = !measuring.task.contents.data || measuring.task.id != request->task_id;
    if (is_new_task || request->needs_fresh_process ||
        request->device_type != measuring.device_type)
        executor_stop(&measuring.executor);
    measuring.device_type = request->device_type;
    if (module_cache_update(&measuring.modules, request->module_id, *args[2].span, module) < 0 ||
        (is_new_task && task_cache_update(session->task_cache_file, request->task_id, *args[3].span,
                                          &measuring.task) < 0))
        return MEASURE_DEVICE_ERROR;
    job->task = measuring.task.contents;
    if (!job->task.data || !module->data) {
        set_error("the device does not have the %s", job->task.data ? "module" : "task");
        return job->task.data ? MEASURE_MODULE_MISSING : MEASURE_TASK_MISSING;
    }
    return parse_job(job) < 0 ? MEASURE_INVALID_REQUEST : MEASURE_OK;
}

static int measure_candidate(const struct invocation *call)
{
    for (int i = 0; i < call->count; i++)
        if (call->args[i].type != TYPE_SPAN)
            return fail("TypeError: argument %d of " MEASURE_FUNCTION_NAME " must be bytes", i);
    struct span signature = *call->args[1].span, module;
    AUTO_FREE char *aligned = malloc(signature.size + 1);
    if (!aligned)
        return fail_out_of_memory();
    struct job job = {
        .signature = {memcpy(aligned, signature.data, signature.size), signature.size}};
    struct measure_reply reply;
    enum measure_outcome outcome = receive_job(call->context, call->args, &job, &module);
    if (outcome == MEASURE_OK)
        run_job(call->context, &job, module, &reply);
    else
        reject_request(outcome, &reply);
    free(job.arguments);
    char bytes[MEASURE_REPLY_SIZE_MAX];
    return return_blob(call->result, TYPE_BYTES, bytes, measure_encode_reply(&reply, bytes));
}

/* An address may be a tunnel's, so it does not tell whether the tuner shares these processors. */
static int describe_host(const struct invocation *call)
{
    struct measure_host host = {.server_pid = getppid()};
    struct cpus allowed = get_allowed_cpus();
    memcpy(host.cpu_mask, allowed.bits, sizeof host.cpu_mask);
    snprintf(host.boot_id, sizeof host.boot_id, "%s", get_boot_id().text);
    char bytes[MEASURE_HOST_SIZE];
    measure_encode_host(&host, bytes);
    return return_blob(call->result, TYPE_BYTES, bytes, sizeof bytes);
}

const struct native measure_functions[] = {
    {MEASURE_FUNCTION_NAME, "bbbb", measure_candidate},
    {MEASURE_HOST_FUNCTION_NAME, "", describe_host},
    {},
};
