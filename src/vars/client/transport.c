/* Writes a shard's calls, reads its replies, and propagates failures. */
#include "vars/client/transport.h"

#include "base/error.h"
#include "os/socket.h"

#include <errno.h>
#include <stdio.h>

/* The shard times out a waiting call itself, and can name the missing rank, so it gets longer. */
constexpr double GRACE_SECONDS = 1;
constexpr size_t REPLY_HEADER_MAX =
    MIB(64); /* enough to list the most variables a shard can have */
static const char CONNECTION_LOST[] =
    "the connection was lost: the shard has stopped or been restarted, or does not admit this peer";

void call_free(struct call *call)
{
    buffer_clear(&call->header);
    free(call->unencoded_request);
    free(call->owned_memory);
    free(call);
}

/*
 * The withdrawal goes before the first call that waits for the rejected change. The calls before it
 * take the change's serial, so that the waiting call is held back until they have ended too.
 */
static int queue_withdrawal(struct shard_link *shard, const struct call *rejected)
{
    rpcstack_vars *vars = shard->vars;
    struct call *call = malloc(sizeof *call);
    if (!call)
        return -1;
    *call = (struct call){
        .deadline = MAX(rejected->deadline, get_monotonic_seconds() + vars->timeout),
        .is_joint = true,
        .is_irrevocable = true,
        .shard = shard,
        .operation = OPERATION_WITHDRAW,
        .serial = rejected->serial,
    };
    struct request request = {
        .operation = OPERATION_WITHDRAW, .rank = vars->rank, .serial = rejected->serial};
    if (codec_encode(&request_schema, &request, &call->header) < 0) {
        call_free(call);
        return -1;
    }
    struct call **link = &shard->oldest_call;
    for (; *link && (*link)->prerequisite_serial < rejected->serial; link = &(*link)->next)
        (*link)->serial = MIN((*link)->serial, rejected->serial);
    call->next = *link;
    *link = call;
    if (!call->next)
        shard->newest_call = call;
    if (shard->unsent_call == call->next)
        shard->unsent_call = call;
    vars->outstanding_count++;
    return 0;
}

/* No shard may apply a joint change that one has rejected. */
static void abort_joint_call(const struct call *rejected, const char *error)
{
    rpcstack_vars *vars = rejected->shard->vars;
    if (rejected->is_irrevocable || *rejected->shard->fatal_error) {
        transport_shut_down(vars, error);
        return;
    }
    for (size_t i = 0; vars->last_withdrawn_serial != rejected->serial && i < vars->shard_count;
         i++)
        if (queue_withdrawal(&vars->shards[i], rejected) < 0)
            transport_shut_down(vars, "out of memory");
    vars->last_withdrawn_serial = rejected->serial;
}

/* `error` is nullptr for success. */
static void finish_oldest_call(struct shard_link *shard, const char *error)
{
    rpcstack_vars *vars = shard->vars;
    struct call *call = shard->oldest_call;
    if (error && !*vars->first_error)
        snprintf(vars->first_error, sizeof vars->first_error, "%s%s%s at %s: %s",
                 operation_names[call->operation], *call->name ? " " : "", call->name,
                 shard->endpoint, error);
    if (error && call->is_joint)
        abort_joint_call(call, error);
    shard->oldest_call = call->next;
    call_free(call);
    vars->outstanding_count--;
}

static void shut_down_shard(struct shard_link *shard, const char *reason)
{
    if (*shard->fatal_error)
        return;
    snprintf(shard->fatal_error, sizeof shard->fatal_error, "%.255s", reason);
    shutdown(shard->reader.fd, SHUT_RDWR);
}

void transport_shut_down(rpcstack_vars *vars, const char *reason)
{
    for (size_t i = 0; i < vars->shard_count; i++)
        shut_down_shard(&vars->shards[i], reason);
}

void transport_fail_calls(struct shard_link *shard, const char *reason)
{
    shut_down_shard(shard, reason);
    while (shard->oldest_call)
        finish_oldest_call(shard, shard->fatal_error);
    shard->unsent_call = nullptr;
}

bool transport_has_output(const struct shard_link *shard)
{
    const rpcstack_vars *vars = shard->vars;
    const struct call *call = shard->unsent_call;
    for (size_t i = 0; call && call->prerequisite_serial > 0 && i < vars->shard_count; i++)
        if (vars->shards[i].oldest_call &&
            vars->shards[i].oldest_call->serial <= call->prerequisite_serial)
            return false;
    return call != nullptr;
}

static int start_writing_call(struct shard_link *shard, struct call *call)
{
    if (call->unencoded_request) {
        call->unencoded_request->rate_order = shard->vars->rate_order;
        if (codec_encode(&request_schema, call->unencoded_request, &call->header) < 0)
            return -1;
    }
    shard->unwritten[0] = (struct iovec){buffer_data(&call->header), buffer_size(&call->header)};
    char *shared = call->shared_payload;
    for (size_t i = 0; i < COUNT(call->payload); i++)
        if (shared)
            shared =
                shared_memory_copy(shared, call->payload[i].iov_base, call->payload[i].iov_len);
        else
            shard->unwritten[1 + i] = call->payload[i];
    return 0;
}

void transport_write_calls(struct shard_link *shard)
{
    struct iovec *unwritten = shard->unwritten;
    for (struct call *call; (call = shard->unsent_call) && transport_has_output(shard);) {
        const struct call *next = call->next;
        int flags = MSG_DONTWAIT |
                    (next && !next->shared_payload && !next->prerequisite_serial ? SEND_MORE : 0);
        pthread_mutex_unlock(&shard->vars->lock);
        bool has_started = get_parts_size(unwritten, COUNT(shard->unwritten)) > 0 ||
                           start_writing_call(shard, call) == 0;
        bool is_disconnected =
            has_started &&
            send_parts(shard->reader.fd, unwritten, COUNT(shard->unwritten), flags) < 0 &&
            errno != EAGAIN;
        pthread_mutex_lock(&shard->vars->lock);
        if (!has_started)
            transport_shut_down(shard->vars, "out of memory");
        if (is_disconnected)
            shutdown(shard->reader.fd, SHUT_RDWR); /* the next read then fails the calls */
        if (!has_started || get_parts_size(unwritten, COUNT(shard->unwritten)) > 0)
            return;
        shard->unsent_call = call->next;
    }
}

static enum io_status read_reply_header(struct shard_link *shard, const struct call *call)
{
    json_auto_t *header = nullptr;
    enum io_status status = frame_reader_read_header(&shard->reader, REPLY_HEADER_MAX, &header);
    if (status != IO_DONE)
        return status;
    const struct reply *reply = &shard->reply;
    if (codec_decode(&reply_schema, header, &shard->reply) < 0)
        return IO_FAILED;
    if (!call)
        return fail("the shard sent a reply to no request");
    size_t expected_size = reply->error ? 0 : call->reply_payload.iov_len;
    if ((uint64_t)reply->payload_size != expected_size)
        return fail("the reply's payload has %jd bytes, but %zu were expected",
                    (intmax_t)reply->payload_size, expected_size);
    shard->has_reply_header = true;
    return IO_DONE;
}

/* `call` is nullptr if no reply is expected. With IO_DONE, *error is the call's error or nullptr.
 */
static enum io_status read_reply(struct shard_link *shard, struct call *call, const char **error)
{
    enum io_status status = shard->has_reply_header ? IO_DONE : read_reply_header(shard, call);
    if (status != IO_DONE || !call || (*error = shard->reply.error))
        return status;
    struct iovec payload = call->reply_payload;
    if (call->shared_payload)
        shared_memory_copy(payload.iov_base, call->shared_reply_payload, payload.iov_len);
    else
        status = frame_reader_read_payload(&shard->reader, payload.iov_base, payload.iov_len);
    if (status == IO_DONE && call->on_reply && call->on_reply(call, &shard->reply) < 0)
        *error = get_error_message();
    return status;
}

void transport_read_replies(struct shard_link *shard)
{
    while (shard->oldest_call) {
        const char *error = nullptr;
        struct call *call = shard->oldest_call == shard->unsent_call ? nullptr : shard->oldest_call;
        pthread_mutex_unlock(&shard->vars->lock);
        enum io_status status = read_reply(shard, call, &error);
        pthread_mutex_lock(&shard->vars->lock);
        if (status == IO_FAILED) {
            transport_fail_calls(shard, shard->reader.is_disconnected ? CONNECTION_LOST
                                                                      : get_error_message());
            codec_clear(&reply_schema, &shard->reply);
            shard->has_reply_header = false;
        }
        if (status != IO_DONE)
            return;
        if (shard->vars->is_observer && shard->reply.step.is_set)
            shard->step = shard->reply.step.value;
        if (shard->oldest_call->replies) {
            shard->oldest_call->replies[get_shard_index(shard)] = shard->reply;
            shard->reply = (struct reply){};
        }
        finish_oldest_call(shard, error);
        codec_clear(&reply_schema, &shard->reply);
        shard->has_reply_header = false;
    }
}

void transport_check_deadlines(struct shard_link *shard)
{
    if (!shard->oldest_call ||
        get_monotonic_seconds() < shard->last_deadline_check_time + GRACE_SECONDS / 16)
        return;
    shard->last_deadline_check_time = get_monotonic_seconds();
    const struct call *call = shard->oldest_call;
    while (call && shard->last_deadline_check_time <= call->deadline + GRACE_SECONDS)
        call = call->next;
    if (call)
        transport_fail_calls(shard, "timed out: the shard does not reply");
}
