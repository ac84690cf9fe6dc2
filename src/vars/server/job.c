/* Admits trainers, counts them at barriers, and applies their changes. */
#include "vars/server/job.h"

#include "base/error.h"
#include "base/log.h"
#include "vars/store/apply.h"
#include "vars/store/gradients.h"

#include <utlist.h>

static bool is_awaited(const struct trainer *trainer)
{
    return !trainer->has_arrived && trainer->state != TRAINER_COMPLETED;
}

/* Whether the trainer's gradients are part of this step, if the step completes. */
static bool contributes_to_step(const struct trainer *trainer)
{
    return trainer->has_arrived || trainer->intent == INTENT_ARRIVE;
}

/* The number of contributors to this step if another shard may have applied it, and otherwise 0. */
static size_t count_ready_trainers(const struct shard *shard)
{
    size_t count = 0;
    for (size_t rank = 0; rank < shard->job.rank_count && !shard->is_async; rank++) {
        const struct trainer *trainer = &shard->job.trainers[rank];
        if (is_awaited(trainer) && trainer->intent == INTENT_NONE)
            return 0;
        count += contributes_to_step(trainer);
    }
    return count;
}

/* Returns their count. `gradients` may be nullptr. */
static size_t list_step_gradients(const struct shard *shard, const struct change **gradients)
{
    size_t count = 0;
    const struct variable *variable;
    const struct change *gradient;
    DL_FOREACH (shard->store.with_gradients, variable)
        DL_FOREACH (variable->gradients, gradient) {
            if (!contributes_to_step(&shard->job.trainers[change_get_rank(gradient)]))
                continue;
            if (gradients)
                gradients[count] = gradient;
            count++;
        }
    return count;
}

struct snapshot job_create_snapshot(const struct shard *shard, int64_t save)
{
    const struct job *job = &shard->job;
    size_t capacity = job->rank_count + 1;
    struct part part = {
        .state = {job->id,
                  save,
                  (int64_t)shard->position.count,
                  shard->step,
                  {check_allocation(calloc(capacity, sizeof(int64_t))), job->rank_count}},
        .shard_index = (int64_t)shard->position.index,
        .is_async = shard->is_async,
        .prepared_ranks.items = check_allocation(calloc(capacity, sizeof(int64_t))),
        .ready_count = (int64_t)count_ready_trainers(shard),
    };
    const struct change **changes = check_allocation(
        calloc(capacity + list_step_gradients(shard, nullptr), sizeof(struct change *)));
    for (size_t rank = 0; rank < job->rank_count; rank++) {
        const struct trainer *trainer = &job->trainers[rank];
        part.state.commit_counts.items[rank] = trainer->commit_count;
        if (trainer->prepared_change) {
            changes[part.prepared_ranks.count] = trainer->prepared_change;
            part.prepared_ranks.items[part.prepared_ranks.count++] = (int64_t)rank;
        }
    }
    size_t change_count = part.prepared_ranks.count;
    if (part.ready_count > 0)
        change_count += list_step_gradients(shard, changes + change_count);
    return (struct snapshot){part, &shard->store, changes, change_count};
}

void snapshot_clear(struct snapshot *snapshot)
{
    codec_clear(&part_schema, &snapshot->part);
    free(snapshot->changes);
}

static void advance_to_step(struct shard *shard, int64_t step)
{
    if (step <= shard->step)
        return;
    shard->step = step;
    shard->is_modified = true;
    shard->job.event_count++;
}

static void apply_step(struct shard *shard, size_t trainer_count)
{
    store_apply_gradients(&shard->store, trainer_count);
    advance_to_step(shard, shard->step + 1);
}

int job_apply_change(struct shard *shard, struct change *change)
{
    int status = store_apply_change(&shard->store, change);
    if (shard->store.variables)
        shard_notify_data(shard);
    shard->is_modified |= status > 0;
    shard->job.event_count++;
    return MIN(status, 0);
}

int job_commit_change(struct shard *shard, struct trainer *trainer)
{
    struct change *change = trainer->prepared_change;
    if (!change)
        return 0;
    trainer->prepared_change = nullptr;
    trainer->commit_count++;
    return job_apply_change(shard, change);
}

void job_discard_prepared_change(struct trainer *trainer)
{
    change_discard(trainer->prepared_change);
    trainer->prepared_change = nullptr;
}

static void resolve_prepared_change(struct shard *shard, struct trainer *trainer,
                                    int64_t commit_count)
{
    if (trainer->commit_count < commit_count)
        job_commit_change(shard, trainer);
    job_discard_prepared_change(trainer);
}

void job_recover_to_state(struct shard *shard, const struct state *state)
{
    for (size_t rank = 0; rank < shard->job.rank_count; rank++) {
        struct trainer *trainer = &shard->job.trainers[rank];
        resolve_prepared_change(shard, trainer, get_commit_count(state, rank));
        if (!contributes_to_step(trainer))
            store_discard_gradients(&shard->store, (int64_t)rank, ANY_SERIAL);
    }
    if (shard->step < state->step && !shard->is_async)
        apply_step(shard, count_ready_trainers(shard));
    advance_to_step(shard, state->step);
}

void job_end(struct shard *shard)
{
    struct job *job = &shard->job;
    for (size_t rank = 0; rank < job->rank_count; rank++)
        job_discard_prepared_change(&job->trainers[rank]);
    store_discard_gradients(&shard->store, ANY_RANK, ANY_SERIAL);
    free(job->trainers);
    free(job->label);
    *job = (struct job){};
}

void job_begin(struct shard *shard, int64_t id, size_t rank_count, const char *label)
{
    shard->job = (struct job){
        .id = id,
        .label = label ? copy_string(label) : nullptr,
        .trainers = check_allocation(calloc(rank_count + 1, sizeof(struct trainer))),
        .rank_count = rank_count,
        .round_step = shard->step,
        .last_written_save = -1,
        .last_aborted_save = -1,
    };
    for (size_t rank = 0; rank < rank_count; rank++)
        shard->job.trainers[rank] = (struct trainer){.rank = rank, .step = shard->step};
    FOR_EACH_VARIABLE (&shard->store, variable)
        memset(&variable->job, 0, sizeof variable->job);
}

bool job_has_connected_trainer(const struct job *job)
{
    for (size_t rank = 0; rank < job->rank_count; rank++)
        if (job->trainers[rank].connection)
            return true;
    return false;
}

void job_add_trainer(struct connection *connection, size_t rank, int64_t commit_count)
{
    struct shard *shard = connection->shard;
    struct trainer *trainer = connection->trainer = &shard->job.trainers[rank];
    resolve_prepared_change(shard, trainer, commit_count);
    *trainer = (struct trainer){TRAINER_RUNNING,
                                connection,
                                rank,
                                shard->job.round_step,
                                .commit_count = trainer->commit_count,
                                .checkpoint_round = -1};
}

void job_remove_connection(struct connection *connection)
{
    struct shard *shard = connection->shard;
    struct trainer *trainer = connection->trainer;
    if (shard->opening_connection == connection)
        shard->opening_connection = nullptr;
    if (trainer)
        trainer->connection = nullptr;
    if (trainer && trainer->state == TRAINER_RUNNING) {
        trainer->state = TRAINER_DEAD;
        if (!shard->job.first_dead_trainer)
            shard->job.first_dead_trainer = trainer;
        if (shard->job.event_count > 0)
            log_warning("rank %zu left at step %jd without calling complete", trainer->rank,
                        (intmax_t)shard->step);
    }
    connections_wake(shard->connections);
}

static void end_round_if_all_arrived(struct shard *shard)
{
    struct job *job = &shard->job;
    size_t arrived_count = 0;
    for (size_t rank = 0; rank < job->rank_count; rank++) {
        if (is_awaited(&job->trainers[rank]))
            return;
        arrived_count += job->trainers[rank].has_arrived;
    }
    if (arrived_count == 0)
        return;
    if (shard->is_async)
        advance_to_step(shard, job->round_step + 1);
    else
        apply_step(shard, arrived_count);
    for (size_t rank = 0; rank < job->rank_count; rank++)
        job->trainers[rank].has_arrived = false;
    job->round_step = shard->step;
    job->round++;
    connections_wake(shard->connections);
}

void job_record_arrival(struct shard *shard, struct trainer *trainer)
{
    trainer->has_arrived = true;
    trainer->intent = INTENT_NONE;
    end_round_if_all_arrived(shard);
}

void job_end_trainer_step(struct shard *shard, struct trainer *trainer, int64_t step)
{
    trainer->step = step + 1;
    if (shard->is_async)
        advance_to_step(shard, trainer->step);
    else
        job_record_arrival(shard, trainer);
}

void job_complete_trainer(struct shard *shard, struct trainer *trainer)
{
    trainer->state = TRAINER_COMPLETED;
    trainer->intent = INTENT_NONE;
    if (!trainer->has_arrived) /* it does not contribute to this step */
        store_discard_gradients(&shard->store, (int64_t)trainer->rank, ANY_SERIAL);
    end_round_if_all_arrived(shard);
}

static bool is_dead_and_awaited(const struct trainer *trainer)
{
    return trainer->state == TRAINER_DEAD && is_awaited(trainer);
}

/* The first to disconnect here may have reacted to a death on another shard, so more are named. */
int job_check_trainers_alive(const struct shard *shard)
{
    enum { OTHER_RANKS_MAX = 3 };
    const struct job *job = &shard->job;
    if (!job->first_dead_trainer)
        return 0;
    const struct trainer *first = job->first_dead_trainer, *end = job->trainers + job->rank_count;
    for (const struct trainer *next = job->trainers; !is_dead_and_awaited(first); first = next++)
        if (next == end)
            return 0;
    set_error("rank %zu died in step %jd: it left without calling complete", first->rank,
              (intmax_t)shard->step);
    int other_count = 0;
    for (const struct trainer *other = job->trainers; other < end && other_count < OTHER_RANKS_MAX;
         other++)
        if (other != first && is_dead_and_awaited(other))
            set_error("%s%s rank %zu", get_error_message(), other_count++ ? "," : "; so did",
                      other->rank);
    return -1;
}

void job_report_missing_ranks(const struct shard *shard)
{
    const struct job *job = &shard->job;
    set_error("timed out in step %jd, waiting for", (intmax_t)shard->step);
    const char *separator = "";
    for (size_t rank = 0; rank < job->rank_count; rank++)
        if (is_awaited(&job->trainers[rank])) {
            set_error("%s%s rank %zu%s", get_error_message(), separator, rank,
                      job->trainers[rank].state == TRAINER_NOT_JOINED ? " (never connected)" : "");
            separator = ",";
        }
    if (job->may_continue_last_job)
        set_error("%s; if a rank of this launch completed before the others connected, give all "
                  "ranks the same RPCSTACK_JOB",
                  get_error_message());
}
