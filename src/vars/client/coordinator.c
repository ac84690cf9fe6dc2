/* Queries every shard's parts, chooses a state, and sends the decision to all shards. */
#include "vars/client/coordinator.h"

#include "base/error.h"
#include "vars/client/queue.h"

static int send_hello(struct shard_link *shard, const struct identity *identity,
                      struct reply_set *replies)
{
    rpcstack_vars *vars = shard->vars;
    size_t index = get_shard_index(shard);
    char secret[SHARED_MEMORY_SECRET_SIZE];
    AUTO_CLOSE int fd = -1;
    shard->shared_memory = shared_memory_create(secret, &fd);
    struct shared_memory_offer offer = {getpid(), fd, secret};
    struct hello hello = {
        .version = VARS_PROTOCOL_VERSION,
        .rank_count = vars->rank_count,
        .shard_index = (int64_t)index,
        .shard_count = (int64_t)vars->shard_count,
        .is_observer = vars->is_observer,
        .label = identity->label,
        .is_label_unique = identity->is_label_unique,
        .clock = get_monotonic_seconds(),
        .shared_memory = shard->shared_memory ? &offer : nullptr,
    };
    if (query_shards(vars, shard, (struct request){.operation = OPERATION_HELLO, .hello = hello}, 0,
                     replies) < 0)
        return -1;
    const struct reply *reply = &replies->items[index];
    if (!reply->has_shared_memory)
        shared_memory_unmap(&shard->shared_memory);
    if (index > 0 && reply->is_async != vars->is_async)
        return fail("%s and %s differ in their --mode", vars->shards->endpoint, shard->endpoint);
    vars->is_async = reply->is_async;
    return 0;
}

static int find_states_in_replies(const struct reply_set *replies, bool only_on_disk,
                                  struct state_list *states)
{
    size_t capacity = 1, count = 0;
    for (size_t i = 0; i < replies->count; i++)
        capacity += replies->items[i].parts.count;
    AUTO_FREE struct part *parts = calloc(capacity, sizeof *parts);
    if (!parts)
        return fail_out_of_memory();
    for (size_t i = 0; i < replies->count; i++) {
        struct part_list listed = replies->items[i].parts;
        for (size_t j = 0; j < listed.count; j++)
            if (!only_on_disk || listed.items[j].path)
                parts[count++] = listed.items[j];
    }
    return find_complete_states((struct part_list){parts, count}, (int64_t)replies->count, states);
}

/* The high half exceeds that of every known job, so later jobs sort later. The low half is random.
 */
static int64_t generate_job_id(const struct reply_set *surveys)
{
    int64_t latest_id = 0;
    for (size_t i = 0; i < surveys->count; i++)
        for (size_t j = 0; j < surveys->items[i].parts.count; j++)
            latest_id = MAX(latest_id, surveys->items[i].parts.items[j].state.job);
    uint32_t random_bits;
    if (getentropy(&random_bits, sizeof random_bits) < 0)
        return fail("cannot generate a job id: %m");
    return MIN((latest_id >> 32) + 1, INT32_MAX) << 32 | random_bits;
}

static int check_shards_unused(const rpcstack_vars *vars, const struct reply_set *surveys)
{
    enum { LISTED_SHARD_COUNT_MAX = 8 };
    bool is_used = false;
    for (size_t i = 0; i < surveys->count; i++)
        is_used |= surveys->items[i].is_used;
    if (!is_used)
        return 0;
    set_error("the shards have no consistent state, and no complete checkpoint:");
    for (size_t i = 0; i < MIN(surveys->count, LISTED_SHARD_COUNT_MAX); i++)
        set_error("%s %s is at step %jd;", get_error_message(), vars->shards[i].endpoint,
                  (intmax_t)surveys->items[i].step.value);
    return fail("%s list every shard and give it its files, or restart the service with an empty "
                "--checkpoint-dir to start a new model",
                get_error_message());
}

/* Fills in the join request for the new job. */
static int begin_job(rpcstack_vars *vars, struct request *join)
{
    AUTO_REPLY_SET replies = {};
    AUTO_STATE_LIST states = {};
    AUTO_STATE_LIST saved_states = {};
    if (query_shards(vars, nullptr, (struct request){.operation = OPERATION_SURVEY}, 0, &replies) <
            0 ||
        find_states_in_replies(&replies, false, &states) < 0 ||
        find_states_in_replies(&replies, true, &saved_states) < 0 ||
        (states.count == 0 && check_shards_unused(vars, &replies) < 0) ||
        (join->job = generate_job_id(&replies)) < 0)
        return -1;
    join->commit_count = 0;
    join->oldest_retained_step = get_oldest_needed_step(&saved_states);
    struct request begin = {.operation = OPERATION_BEGIN,
                            .state = states.count ? states.items : nullptr,
                            .job = join->job};
    return query_shards(vars, nullptr, begin, 0, &replies);
}

int join_or_begin_job(rpcstack_vars *vars, const struct identity *identity)
{
    AUTO_REPLY_SET replies = {};
    struct request join = {.operation = OPERATION_JOIN};
    for (size_t i = 0; i < vars->shard_count; i++) {
        if (send_hello(&vars->shards[i], identity, &replies) < 0)
            return -1;
        const struct reply *reply = &replies.items[i];
        join.job = i == 0 || reply->job == join.job ? reply->job : 0;
        join.commit_count = MAX(join.commit_count, reply->commit_count);
    }
    if ((join.job == 0 && begin_job(vars, &join) < 0) ||
        query_shards(vars, nullptr, join, 0, &replies) < 0)
        return -1;
    for (size_t i = 0; i < vars->shard_count; i++)
        vars->shards[i].step = replies.items[0].step.value;
    return 0;
}

/* Trainers that save the same state compute the same number, so it is written only once. */
static int64_t get_save_number(rpcstack_vars *vars, double timeout)
{
    if (vars->is_async)
        return 0; /* all trainers save together, and the shards number the save by its step */
    AUTO_REPLY_SET replies = {};
    if (query_shards(vars, nullptr, (struct request){.operation = OPERATION_TALLY}, timeout,
                     &replies) < 0)
        return -1;
    int64_t event_count = 0;
    for (size_t i = 0; i < replies.count; i++)
        event_count += replies.items[i].event_count;
    return event_count;
}

/* The other shards' files of an aborted save would fill their disks. Preserves the error message.
 */
static void discard_aborted_save(rpcstack_vars *vars, struct reply_set *replies, double timeout)
{
    struct optional_integer save = {};
    for (size_t i = 0; i < replies->count && !save.is_set; i++)
        save = replies->items[i].aborted_save;
    if (!save.is_set)
        return;
    char error[sizeof vars->first_error] = "";
    strncpy(error, get_error_message(), sizeof error - 1);
    query_shards(vars, nullptr,
                 (struct request){.operation = OPERATION_DISCARD, .save = save.value}, timeout,
                 replies);
    set_error("%s", error);
}

/* Returns whether the shards' files form one state, whose step is then in *step, or -1. */
static int write_checkpoint(rpcstack_vars *vars, int64_t save, double timeout, int64_t *step)
{
    AUTO_REPLY_SET replies = {};
    AUTO_STATE_LIST states = {};
    if (query_shards(vars, nullptr,
                     (struct request){.operation = OPERATION_CHECKPOINT, .save = save}, timeout,
                     &replies) < 0) {
        discard_aborted_save(vars, &replies, timeout);
        return -1;
    }
    if (find_states_in_replies(&replies, true, &states) < 0)
        return -1;
    const struct part *saved_part = replies.items[0].saved_part;
    const struct state *state = saved_part ? find_same_save(&states, &saved_part->state) : nullptr;
    if (!state)
        return false;
    *step = state->step;
    struct request prune = {.operation = OPERATION_PRUNE,
                            .oldest_retained_step = get_oldest_needed_step(&states)};
    return query_shards(vars, nullptr, prune, timeout, &replies) < 0 ? -1 : true;
}

int64_t rpcstack_vars_checkpoint(rpcstack_vars *vars, double timeout)
{
    /* After a failed call, the shards are not in the state that the caller means to save. */
    if (wait_for_calls(vars) < 0)
        return -1;
    /* A retry is needed if another trainer's load arrives between the shards' saves. */
    for (int64_t previous_save = -1, save, step;; previous_save = save) {
        if ((save = get_save_number(vars, timeout)) < 0)
            return -1;
        if (save == previous_save)
            return fail("the shards are at different steps; each needs every batch barrier");
        int status = write_checkpoint(vars, save, timeout, &step);
        if (status != 0)
            return status < 0 ? -1 : step;
    }
}
