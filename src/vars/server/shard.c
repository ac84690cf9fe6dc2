/* Initializes a shard, tracks its origin, and encodes its replies. */
#include "vars/server/shard.h"

void shard_init(struct shard *shard, bool is_async, size_t memory_limit,
                progress_callback *on_progress)
{
    *shard = (struct shard){
        .is_async = is_async,
        .budget.limit = memory_limit,
        .store = {&shard->budget, on_progress},
        .archive = {.lock_fd = -1, .last_step = -1},
    };
    clock_gettime(CLOCK_REALTIME, &shard->start_time);
}

void shard_set_origin(struct shard *shard, const struct state *state,
                      struct shard_position position)
{
    if (shard->origin)
        free(shard->origin->commit_counts.items);
    free(shard->origin);
    shard->origin = nullptr;
    shard->position = position;
    if (!state)
        return;
    size_t rank_count = state->commit_counts.count;
    int64_t *commit_counts = check_allocation(calloc(rank_count + 1, sizeof(int64_t)));
    for (size_t rank = 0; rank < rank_count; rank++)
        commit_counts[rank] = get_commit_count(state, rank);
    shard->origin = NEW(struct state);
    *shard->origin = (struct state){
        state->job, state->save, (int64_t)position.count, state->step, {commit_counts, rank_count}};
}

struct part shard_get_origin_part(const struct shard *shard)
{
    return (struct part){*shard->origin, (int64_t)shard->position.index};
}

void shard_notify_data(struct shard *shard)
{
    if (shard->on_first_data)
        shard->on_first_data();
    shard->on_first_data = nullptr;
}

int shard_send_reply(struct connection *connection, struct reply reply)
{
    reply.payload_size = (int64_t)connection->reply_payload_size;
    if (connection->is_observer)
        reply.step = (struct optional_integer){true, connection->shard->step};
    if (codec_encode(&reply_schema, &reply, &connection->reply_header) < 0)
        exit_out_of_memory();
    return 0;
}
