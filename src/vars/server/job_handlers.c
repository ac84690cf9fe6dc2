/* The requests with which trainers synchronize, save their job and leave it. */
#include "base/error.h"
#include "vars/server/handler.h"
#include "vars/server/persistence.h"
#include "vars/store/gradients.h"

static int execute_will_arrive(struct connection *connection)
{
    connection->trainer->intent = INTENT_ARRIVE;
    return 0;
}

static int execute_batch_barrier(struct connection *connection)
{
    struct shard *shard = connection->shard;
    job_end_trainer_step(shard, connection->trainer, connection->request.step);
    if (shard->job.has_declaration_waiters)
        connections_wake(shard->connections);
    shard->job.has_declaration_waiters = false;
    return 0;
}

static int execute_will_complete(struct connection *connection)
{
    connection->trainer->intent = INTENT_COMPLETE;
    return 0;
}

static int execute_complete(struct connection *connection)
{
    job_complete_trainer(connection->shard, connection->trainer);
    connections_wake(connection->shard->connections);
    return 0;
}

static int execute_commit(struct connection *connection)
{
    return job_commit_change(connection->shard, connection->trainer);
}

static int execute_withdraw(struct connection *connection)
{
    struct trainer *trainer = connection->trainer;
    int64_t serial = MAX(connection->request.serial, 0);
    if (trainer->prepared_change && trainer->prepared_change->request.serial == serial)
        job_discard_prepared_change(trainer);
    store_discard_gradients(&connection->shard->store, (int64_t)trainer->rank, serial);
    return 0;
}

/* A synchronous shard cannot advance before this trainer does, so all shards save the same step. */
static enum readiness wait_for_step_boundary(struct connection *connection)
{
    const struct shard *shard = connection->shard;
    if (!shard->is_async && connection->request.step < shard->step)
        return fail("the other trainers have advanced from step %jd to step %jd",
                    (intmax_t)connection->request.step, (intmax_t)shard->step);
    return wait_for_step(connection);
}

/* Aborted saves are counted, so that a retry gets a new save number. */
static int execute_tally(struct connection *connection)
{
    const struct job *job = &connection->shard->job;
    return shard_send_reply(
        connection, (struct reply){.event_count = job->event_count + job->aborted_save_count});
}

/* Asynchronous trainers have no step boundary, so they create one by all waiting here. */
static enum readiness prepare_checkpoint(struct connection *connection)
{
    struct shard *shard = connection->shard;
    struct trainer *trainer = connection->trainer;
    if (!shard->is_async)
        return wait_for_step_boundary(connection);
    if (trainer->checkpoint_round < 0) {
        trainer->checkpoint_round = shard->job.round;
        job_record_arrival(shard, trainer);
    }
    bool has_round_ended = shard->job.round != trainer->checkpoint_round;
    if (!has_round_ended && job_check_trainers_alive(shard) == 0)
        return REQUEST_WAITING;
    trainer->checkpoint_round = -1;
    trainer->has_arrived = false;
    return has_round_ended ? REQUEST_READY : REQUEST_REJECTED;
}

/* The shard never retries a save that it has aborted, so the others can remove their files of it.
 */
static int abort_save(struct connection *connection, int64_t save)
{
    struct job *job = &connection->shard->job;
    if (save <= job->last_written_save || save < job->last_aborted_save)
        return -1;
    job->aborted_save_count += save > job->last_aborted_save;
    job->last_aborted_save = save;
    return shard_send_reply(
        connection, (struct reply){.error = get_error_message(), .aborted_save = {true, save}});
}

static int execute_checkpoint(struct connection *connection)
{
    struct shard *shard = connection->shard;
    int64_t save = shard->is_async ? shard->job.round_step : connection->request.save;
    if (save <= shard->job.last_aborted_save) {
        set_error("this checkpoint has already failed for another trainer; call checkpoint again");
        return abort_save(connection, save);
    }
    AUTO_SNAPSHOT snapshot = job_create_snapshot(shard, save);
    if (shard_save(shard, &snapshot) < 0)
        return abort_save(connection, save);
    shard->job.last_written_save = MAX(shard->job.last_written_save, save);
    AUTO_CATALOG catalog = shard->position.index == 0
                               ? archive_list_service_files(&shard->archive, 0)
                               : archive_list_own_files(&shard->archive);
    struct part_list parts = catalog_list_parts(&catalog, 0);
    shard_send_reply(connection, (struct reply){.saved_part = &snapshot.part, .parts = parts});
    free(parts.items);
    return 0;
}

static int execute_discard(struct connection *connection)
{
    struct shard *shard = connection->shard;
    archive_discard_save(&shard->archive,
                         &(struct state){shard->job.id, connection->request.save,
                                         (int64_t)shard->position.count, shard->step});
    return 0;
}

/* Only a client knows which checkpoints every shard has. */
static int execute_prune(struct connection *connection)
{
    struct shard *shard = connection->shard;
    archive_prune(&shard->archive, MIN(connection->request.oldest_retained_step, shard->step));
    return 0;
}

const struct handler job_handlers[] = {
    {OPERATION_BATCH_BARRIER, ACCESS_TRAINER, wait_for_open_step, execute_batch_barrier},
    {OPERATION_WILL_ARRIVE, ACCESS_TRAINER, wait_for_open_step, execute_will_arrive},
    {OPERATION_COMMIT, ACCESS_TRAINER, nullptr, execute_commit},
    {OPERATION_FETCH_BARRIER, ACCESS_READ, wait_for_step, nullptr},
    {OPERATION_WITHDRAW, ACCESS_TRAINER, nullptr, execute_withdraw},
    {OPERATION_WILL_COMPLETE, ACCESS_TRAINER, nullptr, execute_will_complete},
    {OPERATION_COMPLETE, ACCESS_TRAINER, nullptr, execute_complete},
    {OPERATION_TALLY, ACCESS_TRAINER, wait_for_step_boundary, execute_tally},
    {OPERATION_CHECKPOINT, ACCESS_TRAINER, prepare_checkpoint, execute_checkpoint},
    {OPERATION_DISCARD, ACCESS_TRAINER, nullptr, execute_discard},
    {OPERATION_PRUNE, ACCESS_TRAINER, nullptr, execute_prune},
    {},
};
