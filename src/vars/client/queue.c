/* Turns a submission into each shard's calls. */
#include "vars/client/queue.h"

#include "base/error.h"
#include "os/memory.h"
#include "os/socket.h"
#include "vars/client/driver.h"
#include "vars/client/transport.h"
#include "vars/protocol/hash.h"

#include <math.h>

constexpr size_t CACHE_LINE_SIZE = 64;
constexpr size_t SMALL_CALL_SIZE = KIB(4);
constexpr size_t SMALL_SHARED_CALL_SIZE = MIB(2);

static size_t get_payload_size(const struct call *call)
{
    return get_parts_size(call->payload, COUNT(call->payload));
}

static void allocate_shared_memory(struct call *call, struct request *request)
{
    struct shard_link *shard = call->shard;
    if (!shard->oldest_call)
        shard->shared_memory_used = 0;
    if (!shard->shared_memory ||
        MAX(get_payload_size(call), call->reply_payload.iov_len) > SHARED_MEMORY_SIZE)
        return;
    size_t offset = shard->shared_memory_used,
           payload_size = roundup(get_payload_size(call), CACHE_LINE_SIZE);
    size_t size = payload_size + roundup(call->reply_payload.iov_len, CACHE_LINE_SIZE);
    if (size < SMALL_CALL_SIZE || size > SHARED_MEMORY_SIZE - offset)
        return;
    call->shared_payload = shard->shared_memory + offset;
    call->shared_reply_payload = call->shared_payload + payload_size;
    shard->shared_memory_used += size;
    request->payload_offset = (struct optional_integer){true, (int64_t)offset};
    request->reply_offset = (struct optional_integer){true, (int64_t)(offset + payload_size)};
}

static void *allocate_payload_copy(size_t size)
{
    void *memory;
    if (size < 2 * HUGE_PAGE_SIZE)
        return malloc(size);
    if (posix_memalign(&memory, HUGE_PAGE_SIZE, size) != 0)
        return nullptr;
    prefer_huge_pages(memory,
                      size - size % HUGE_PAGE_SIZE); /* page faults would dominate the copy */
    return memory;
}

/*
 * Makes the payload's two `parts` independent of the caller's memory. A payload that goes through
 * the shared memory is copied there now, which costs no extra copy.
 */
static int copy_payload(struct call *call, struct iovec *parts)
{
    size_t size = get_parts_size(parts, COUNT(call->payload));
    if (size == 0 || call->owned_memory) /* partitioned rows are already copies */
        return 0;
    char *copy = call->shared_payload;
    if (!copy && !(copy = call->owned_memory = allocate_payload_copy(size)))
        return -1;
    char *end = copy;
    for (size_t i = 0; i < COUNT(call->payload); i++) {
        end = shared_memory_copy(end, parts[i].iov_base, parts[i].iov_len);
        parts[i] = (struct iovec){};
    }
    if (!call->shared_payload)
        parts[0] = (struct iovec){copy, size};
    return 0;
}

/* A shard on this host reads a large payload in about the time that copying it would take. */
static bool can_defer_copy(const struct call *call)
{
    const struct shard_link *shard = call->shard;
    return get_payload_size(call) > SHARED_MEMORY_SIZE && shard->shared_memory &&
           !call->owned_memory && !call->is_joint && !shard->unsent_call && !*shard->fatal_error &&
           !shard->vars->driver.is_acquired;
}

static int finish_deferred_copy(struct shard_link *shard)
{
    if (!shard->unsent_call || !shard->unsent_call->defers_copy ||
        shard->vars->driver.is_acquired || !driver_write_until_stalled(shard))
        return 0;
    shard->unsent_call->defers_copy = false;
    return copy_payload(shard->unsent_call, &shard->unwritten[1]);
}

/* Concurrent asynchronous set_rate calls are ordered by the first shard's event count. */
static bool needs_rate_order(const rpcstack_vars *vars, const struct request *request)
{
    return vars->is_async && request->is_joint && request->operation == OPERATION_SET_RATE;
}

static int store_rate_order(struct call *call, struct reply *reply)
{
    call->shard->vars->rate_order = (double)reply->event_count + 1;
    return 0;
}

static int encode_request(struct call *call, struct request *request)
{
    const struct shard_link *shard = call->shard;
    allocate_shared_memory(call, request);
    request->rank = shard->vars->rank;
    request->step = shard->step;
    request->serial = call->serial;
    request->deadline = call->deadline;
    request->payload_size = (int64_t)get_payload_size(call);
    if (!needs_rate_order(shard->vars, request))
        return codec_encode(&request_schema, request, &call->header);
    if (!(call->unencoded_request = malloc(sizeof *request)))
        return -1;
    *call->unencoded_request = *request;
    call->unencoded_request->name = call->name;
    return 0;
}

static int enqueue_call(struct shard_link *shard, const struct submission *submission)
{
    struct request request = submission->request;
    struct call *call = malloc(sizeof *call);
    if (!call)
        return -1;
    *call = submission->call;
    call->shard = shard;
    call->operation = call->is_irrevocable ? submission->commit_operation : request.operation;
    strncpy(call->name, request.name ? request.name : "", sizeof call->name - 1);
    if (submission->specialize)
        submission->specialize(call, &request);
    bool copies_inputs = shard->vars->copies_inputs;
    call->defers_copy = copies_inputs && can_defer_copy(call);
    if (encode_request(call, &request) < 0 ||
        (copies_inputs && !call->defers_copy && copy_payload(call, call->payload) < 0)) {
        call_free(call);
        return -1;
    }
    size_t size = get_payload_size(call) + call->reply_payload.iov_len;
    shard->sends_inline =
        size <= (call->shared_payload ? SMALL_SHARED_CALL_SIZE : SMALL_CALL_SIZE) &&
        (!shard->unsent_call || (shard->sends_inline && call->prerequisite_serial));
    shard->step += request.operation == OPERATION_BATCH_BARRIER;
    *(shard->oldest_call ? &shard->newest_call->next : &shard->oldest_call) = call;
    shard->newest_call = call;
    if (!shard->unsent_call)
        shard->unsent_call = call;
    shard->vars->outstanding_count++;
    return 0;
}

static int enqueue_on_shards(rpcstack_vars *vars, struct submission *submission)
{
    submission->call.serial = ++vars->last_serial;
    if (submission->shard)
        return enqueue_call(submission->shard, submission);
    for (size_t i = 0; i < vars->shard_count; i++)
        if (enqueue_call(&vars->shards[i], submission) < 0)
            return -1;
    return 0;
}

static int enqueue_all_phases(rpcstack_vars *vars, struct submission *submission)
{
    struct call *call = &submission->call;
    call->is_joint = submission->request.is_joint =
        submission->is_atomic && !submission->shard && vars->shard_count > 1;
    if (needs_rate_order(vars, &submission->request)) {
        struct submission tally = {{.operation = OPERATION_TALLY},
                                   {.on_reply = store_rate_order, .deadline = call->deadline},
                                   vars->shards};
        if (enqueue_on_shards(vars, &tally) < 0)
            return -1;
        call->prerequisite_serial = tally.call.serial;
    }
    if (enqueue_on_shards(vars, submission) < 0)
        return -1;
    if (!call->is_joint || submission->commit_operation == OPERATION_NONE)
        return 0;
    return enqueue_on_shards(vars, &(struct submission){{.operation = submission->commit_operation},
                                                        {.deadline = call->deadline,
                                                         .prerequisite_serial = call->serial}});
}

int check_timeout(double timeout)
{
    return timeout >= 0
               ? 0
               : fail("timeout %g must be a number of seconds, or 0 for the default", timeout);
}

int lock_handle(rpcstack_vars *vars)
{
    if (getpid() != vars->owner_pid)
        return fail("the handle belongs to process %d; a forked child must open its own",
                    vars->owner_pid);
    pthread_mutex_lock(&vars->lock);
    return 0;
}

/* With nullptr, checks every shard. */
static int check_no_partial_barrier(const rpcstack_vars *vars, const struct shard_link *target)
{
    for (const struct shard_link *shard = vars->shards; shard < vars->shards + vars->shard_count;
         shard++)
        if (shard->has_partial_barrier && (!target || target == shard))
            return fail(
                "the batch barrier of step %jd was sent to %s but not yet to every endpoint; "
                "send it to the others first",
                (intmax_t)shard->step, shard->endpoint);
    return 0;
}

int record_partial_barrier(struct shard_link *shard)
{
    rpcstack_vars *vars = shard->vars;
    if (lock_handle(vars) < 0)
        return -1;
    int status = check_no_partial_barrier(vars, shard);
    shard->has_partial_barrier = true;
    bool is_complete = true;
    for (size_t i = 0; i < vars->shard_count; i++)
        is_complete &= vars->shards[i].has_partial_barrier;
    for (size_t i = 0; is_complete && i < vars->shard_count; i++)
        vars->shards[i].has_partial_barrier = false;
    pthread_mutex_unlock(&vars->lock);
    return status < 0 ? -1 : is_complete;
}

int submit_request(rpcstack_vars *vars, const struct submission *submission)
{
    double timeout = submission->timeout;
    if (check_timeout(timeout) < 0 || lock_handle(vars) < 0)
        return -1;
    struct submission copy = *submission;
    copy.call.deadline =
        get_monotonic_seconds() + (timeout > 0 ? MIN(timeout, TIMEOUT_MAX) : vars->timeout);
    if (check_no_partial_barrier(vars, copy.shard) < 0) {
        pthread_mutex_unlock(&vars->lock);
        return -1;
    }
    int status = enqueue_all_phases(vars, &copy);
    if (status == 0)
        status = finish_deferred_copy(copy.shard ? copy.shard : vars->shards);
    if (status < 0)
        transport_shut_down(vars, "out of memory");
    driver_notify(vars);
    pthread_mutex_unlock(&vars->lock);
    return status < 0 ? fail_out_of_memory() : 0;
}

int wait_for_calls(rpcstack_vars *vars)
{
    if (lock_handle(vars) < 0)
        return -1;
    driver_wait(vars, INFINITY);
    int status = *vars->first_error ? fail("%s", vars->first_error) : 0;
    *vars->first_error = '\0';
    pthread_mutex_unlock(&vars->lock);
    return status;
}

/* Another thread's wait may have consumed the error of one of these calls. */
static int check_replies(rpcstack_vars *vars, const struct shard_link *target,
                         const struct reply_set *replies)
{
    int status = 0;
    pthread_mutex_lock(&vars->lock);
    for (size_t i = 0; status == 0 && i < vars->shard_count; i++) {
        const struct shard_link *shard = &vars->shards[i];
        const char *error = replies->items[i].error ? replies->items[i].error : shard->fatal_error;
        if (*error && (!target || target == shard))
            status = fail("%s: %s", shard->endpoint, error);
    }
    pthread_mutex_unlock(&vars->lock);
    return status;
}

int query_shards(rpcstack_vars *vars, struct shard_link *shard, struct request request,
                 double timeout, struct reply_set *replies)
{
    if (!replies->items && !(replies->items = calloc(vars->shard_count, sizeof(struct reply))))
        return fail_out_of_memory();
    replies->count = vars->shard_count;
    for (size_t i = 0; i < vars->shard_count; i++)
        if (!shard || shard == &vars->shards[i])
            codec_clear(&reply_schema, &replies->items[i]);
    int status = submit_request(
        vars, &(struct submission){request, {.replies = replies->items}, shard, timeout});
    return wait_for_calls(vars) < 0 || status < 0 ? -1 : check_replies(vars, shard, replies);
}

void reply_set_clear(struct reply_set *replies)
{
    for (size_t i = 0; i < replies->count; i++)
        codec_clear(&reply_schema, &replies->items[i]);
    free(replies->items);
    *replies = (struct reply_set){};
}

int select_shard(rpcstack_vars *vars, const char *endpoint, const char *dense_name,
                 struct shard_link **shard)
{
    *shard = dense_name ? &vars->shards[get_shard_of_name(dense_name, vars->shard_count)] : nullptr;
    if (!endpoint)
        return 0;
    for (*shard = vars->shards; *shard < vars->shards + vars->shard_count; ++*shard)
        if (string_equal((*shard)->endpoint, endpoint))
            return 0;
    return fail("%s is not among the endpoints that the handle was opened with", endpoint);
}
