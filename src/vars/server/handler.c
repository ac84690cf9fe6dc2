/* Determines whether a request can run in the shard's current step. */
#include "vars/server/handler.h"

#include "base/error.h"

enum readiness wait_for_step(struct connection *connection)
{
    const struct shard *shard = connection->shard;
    if (shard->is_async || !connection->trainer || connection->request.step <= shard->step)
        return REQUEST_READY;
    return job_check_trainers_alive(shard) < 0 ? REQUEST_REJECTED : REQUEST_WAITING;
}

enum readiness wait_for_open_step(struct connection *connection)
{
    const struct shard *shard = connection->shard;
    const struct trainer *trainer = connection->trainer;
    int64_t step = connection->request.step;
    if (trainer->state == TRAINER_COMPLETED)
        return fail("rank %zu has already called complete", trainer->rank);
    if (!shard->is_async && step < trainer->step)
        return fail("rank %zu has already ended step %jd", trainer->rank, (intmax_t)step);
    if (!shard->is_async && step == shard->step && job_check_trainers_alive(shard) < 0)
        return REQUEST_REJECTED;
    return wait_for_step(connection);
}

const struct trainer *find_awaited_declarer(const struct connection *connection)
{
    const struct shard *shard = connection->shard;
    const struct variable *variable = store_find_variable(&shard->store, connection->request.name);
    if (!variable || !connection->trainer)
        return nullptr;
    for (size_t rank = 0; rank < MIN(variable->declarer_rank, connection->trainer->rank); rank++) {
        const struct trainer *trainer = &shard->job.trainers[rank];
        if (trainer->step <= variable->declaration_step && !trainer->has_arrived &&
            trainer->state != TRAINER_COMPLETED)
            return trainer;
    }
    return nullptr;
}
