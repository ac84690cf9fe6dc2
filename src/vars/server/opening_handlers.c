/*
 * The requests that open a handle. Shards do not communicate, so the client locks each in turn, and
 * either joins the job that all of them have, or brings them to one state and begins a new job.
 */
#include "base/error.h"
#include "os/socket.h"
#include "vars/server/handler.h"
#include "vars/server/persistence.h"

static struct shard_position get_requested_position(const struct hello *hello)
{
    return (struct shard_position){(size_t)hello->shard_index, (size_t)hello->shard_count};
}

static bool has_requested_position(const struct shard *shard, const struct hello *hello)
{
    return hello->shard_index == (int64_t)shard->position.index &&
           hello->shard_count == (int64_t)shard->position.count;
}

static bool has_been_used(const struct shard *shard)
{
    return shard->store.variables || shard->step > 0;
}

static int check_hello(const struct shard *shard, const struct hello *hello)
{
    if (hello->version != VARS_PROTOCOL_VERSION)
        return fail("the client uses protocol version %jd, but this service uses %d",
                    (intmax_t)hello->version, VARS_PROTOCOL_VERSION);
    if (hello->shard_index < 0 || hello->shard_index >= hello->shard_count ||
        hello->shard_count > INT32_MAX)
        return fail("there is no shard %jd of %jd", (intmax_t)hello->shard_index,
                    (intmax_t)hello->shard_count);
    if (!hello->is_observer &&
        (hello->rank < 0 || hello->rank >= hello->rank_count || hello->rank_count > VARS_RANKS_MAX))
        return fail("there is no rank %jd of %jd; the limit is %d ranks", (intmax_t)hello->rank,
                    (intmax_t)hello->rank_count, VARS_RANKS_MAX);
    /* Only data that comes directly from a checkpoint can be resharded. */
    if (!has_requested_position(shard, hello) && has_been_used(shard) &&
        (shard->job.id || hello->shard_count == (int64_t)shard->position.count))
        return fail("this endpoint holds the data of shard %zu of %zu, but is listed as %jd of "
                    "%jd; list the "
                    "endpoints as before",
                    shard->position.index, shard->position.count, (intmax_t)hello->shard_index,
                    (intmax_t)hello->shard_count);
    return 0;
}

/* Returns nullptr for an observer, or if the job has another number of ranks. */
static const struct trainer *find_requested_trainer(const struct job *job,
                                                    const struct hello *hello)
{
    return !hello->is_observer && hello->rank_count == (int64_t)job->rank_count
               ? &job->trainers[hello->rank]
               : nullptr;
}

static bool is_rank_vacant(const struct job *job, const struct hello *hello)
{
    const struct trainer *trainer = find_requested_trainer(job, hello);
    return trainer && trainer->state == TRAINER_NOT_JOINED && !job->first_dead_trainer;
}

/* After all trainers have left, only a unique label distinguishes a late rank from a relaunch. */
static bool may_be_relaunch(const struct job *job, const struct hello *hello)
{
    bool has_completed_trainer = false;
    for (size_t rank = 0; rank < job->rank_count; rank++)
        has_completed_trainer |= job->trainers[rank].state == TRAINER_COMPLETED;
    return has_completed_trainer && !hello->is_label_unique && !job_has_connected_trainer(job);
}

static bool can_join_job(const struct shard *shard, const struct hello *hello)
{
    const struct job *job = &shard->job;
    if (!job->id || !has_requested_position(shard, hello))
        return false;
    if (hello->is_observer)
        return job_has_connected_trainer(job) || !job->first_dead_trainer;
    if (!find_requested_trainer(job, hello) ||
        !string_equal(hello->label ? hello->label : "", job->label ? job->label : ""))
        return false;
    return (shard->is_async && job_has_connected_trainer(job)) ||
           (is_rank_vacant(job, hello) && !may_be_relaunch(job, hello));
}

static bool has_unprocessed_disconnect(const struct job *job)
{
    for (size_t rank = 0; rank < job->rank_count; rank++)
        if (job->trainers[rank].connection &&
            is_peer_closed(job->trainers[rank].connection->reader.fd))
            return true;
    return false;
}

static enum readiness prepare_hello(struct connection *connection)
{
    struct shard *shard = connection->shard;
    struct hello *hello = &connection->request.hello;
    hello->rank = connection->request.rank;
    if (check_hello(shard, hello) < 0)
        return REQUEST_REJECTED;
    if (shard->opening_connection || has_unprocessed_disconnect(&shard->job))
        return REQUEST_WAITING;
    const struct trainer *trainer = find_requested_trainer(&shard->job, hello);
    if (trainer && trainer->connection)
        return fail("another trainer is connected as rank %zu", trainer->rank);
    /* It waits before it takes the lock, so that late ranks of the current job can still join. */
    if (hello->shard_index == 0 && !can_join_job(shard, hello) &&
        job_has_connected_trainer(&shard->job))
        return REQUEST_WAITING;
    shard->opening_connection = connection;
    connection->has_hello = true;
    connection->hello = *hello;
    connection->hello.shared_memory = nullptr;
    hello->label = nullptr;
    return REQUEST_READY;
}

static int execute_hello(struct connection *connection)
{
    const struct shard *shard = connection->shard;
    const struct trainer *trainer = find_requested_trainer(&shard->job, &connection->hello);
    const struct shared_memory_offer *offer = connection->request.hello.shared_memory;
    connection->shared_memory = offer ? shared_memory_attach(offer) : nullptr;
    return shard_send_reply(connection,
                            (struct reply){
                                .has_shared_memory = connection->shared_memory != nullptr,
                                .is_async = shard->is_async,
                                .job = can_join_job(shard, &connection->hello) ? shard->job.id : 0,
                                .commit_count = trainer ? trainer->commit_count : 0,
                            });
}

static enum readiness wait_for_trainers_to_leave(struct connection *connection)
{
    return job_has_connected_trainer(&connection->shard->job) ? REQUEST_WAITING : REQUEST_READY;
}

/* A client that dies while opening leaves some shards in its new job, still at the old state. */
static bool is_at_origin(const struct shard *shard)
{
    return shard->origin && shard->job.event_count == 0;
}

static int execute_survey(struct connection *connection)
{
    const struct shard *shard = connection->shard;
    AUTO_CATALOG catalog = connection->hello.shard_index == 0
                               ? archive_list_service_files(&shard->archive, 0)
                               : archive_list_own_files(&shard->archive);
    AUTO_SNAPSHOT snapshot = job_create_snapshot(shard, FINAL_SAVE);
    struct part_list parts = catalog_list_parts(&catalog, 2);
    bool is_used = has_been_used(shard) || parts.count > 0;
    if (has_requested_position(shard, &connection->hello) && is_at_origin(shard))
        parts.items[parts.count++] = shard_get_origin_part(shard);
    if (has_requested_position(shard, &connection->hello) && shard->job.id)
        parts.items[parts.count++] = snapshot.part;
    shard_send_reply(
        connection,
        (struct reply){.parts = parts, .is_used = is_used, .step = {true, shard->step}});
    free(parts.items);
    return 0;
}

static bool can_recover_to_state(const struct shard *shard, const struct state *state)
{
    AUTO_SNAPSHOT snapshot = job_create_snapshot(shard, FINAL_SAVE);
    return shard->job.id && can_reach_state(&snapshot.part, state);
}

/* The origin may have been resharded, so the shard count is not compared. */
static bool is_origin_state(const struct shard *shard, const struct state *state)
{
    if (!is_at_origin(shard))
        return false;
    struct part origin = shard_get_origin_part(shard);
    origin.state.shard_count = state->shard_count;
    return can_reach_state(&origin, state);
}

static int move_to_state(struct shard *shard, const struct state *state, const struct hello *hello)
{
    bool has_position = has_requested_position(shard, hello);
    if (!state && has_been_used(shard))
        return fail("a shard that has been used cannot begin a job without a state");
    if (state && has_position && can_recover_to_state(shard, state))
        job_recover_to_state(shard, state);
    else if (state && !(has_position && is_origin_state(shard, state)))
        return shard_restore(shard, state, get_requested_position(hello));
    job_end(shard);
    shard_set_origin(shard, state, get_requested_position(hello));
    return 0;
}

static int execute_begin(struct connection *connection)
{
    struct shard *shard = connection->shard;
    const struct request *request = &connection->request;
    const struct hello *hello = &connection->hello;
    if (request->job <= 0)
        return fail("job id %jd must be positive", (intmax_t)request->job);
    bool may_continue_last_job =
        is_rank_vacant(&shard->job, hello) && may_be_relaunch(&shard->job, hello);
    if (move_to_state(shard, request->state, hello) < 0)
        return -1;
    if (!request->state)
        shard->first_job_id = request->job;
    job_begin(shard, request->job, hello->is_observer ? 0 : (size_t)hello->rank_count,
              hello->label);
    shard->job.may_continue_last_job = may_continue_last_job;
    return 0;
}

static int execute_join(struct connection *connection)
{
    struct shard *shard = connection->shard;
    const struct request *request = &connection->request;
    const struct trainer *trainer = find_requested_trainer(&shard->job, &connection->hello);
    if (!shard->job.id || request->job != shard->job.id ||
        (!connection->hello.is_observer && (!trainer || trainer->connection)))
        return fail("job %jd is not this shard's job, or has no vacant rank %jd",
                    (intmax_t)request->job, (intmax_t)connection->hello.rank);
    connection->is_observer = connection->hello.is_observer;
    connection->restore_count = shard->restore_count;
    if (trainer)
        job_add_trainer(connection, trainer->rank, request->commit_count);
    archive_prune(&shard->archive, MIN(request->oldest_retained_step, shard->step));
    shard->opening_connection = nullptr;
    connections_wake(shard->connections);
    return shard_send_reply(connection, (struct reply){.step = {true, shard->job.round_step}});
}

const struct handler opening_handlers[] = {
    {OPERATION_HELLO, ACCESS_BEFORE_HELLO, prepare_hello, execute_hello},
    {OPERATION_SURVEY, ACCESS_WHILE_OPENING, wait_for_trainers_to_leave, execute_survey},
    {OPERATION_BEGIN, ACCESS_WHILE_OPENING, wait_for_trainers_to_leave, execute_begin},
    {OPERATION_JOIN, ACCESS_WHILE_OPENING, nullptr, execute_join},
    {},
};
