/* Groups ids and rows by shard, and scatters the rows that come back. */
#include "vars/client/partition.h"

#include "base/error.h"
#include "vars/protocol/hash.h"

/* One allocation: this struct, then the ids, their indices in the caller's array, and the rows. */
struct partition {
    size_t row_count, row_size;
    int64_t *ids;
    uint64_t *source_indices;
    char *rows;
};

static struct partition *create_partition(size_t capacity, size_t row_size)
{
    uint64_t size =
        sizeof(struct partition) + capacity * (2 * sizeof(int64_t) + (uint64_t)row_size);
    struct partition *partition = size < SIZE_MAX ? malloc((size_t)size) : nullptr;
    if (partition) {
        int64_t *ids = (int64_t *)(partition + 1);
        *partition = (struct partition){0, row_size, ids, (uint64_t *)(ids + capacity),
                                        (char *)(ids + 2 * capacity)};
    }
    return partition;
}

static int scatter_rows(struct call *call, struct reply *)
{
    const struct partition *partition = call->owned_memory;
    for (size_t i = 0; i < partition->row_count; i++)
        memcpy((char *)call->context + partition->source_indices[i] * partition->row_size,
               partition->rows + i * partition->row_size, partition->row_size);
    return 0;
}

/* The template's context is the array of partitions, each of which moves into its shard's call. */
static void assign_partition(struct call *call, struct request *request)
{
    struct partition **slot = (struct partition **)call->context + get_shard_index(call->shard);
    struct partition *partition = call->owned_memory = *slot;
    struct iovec rows = {partition->rows, partition->row_count * partition->row_size};
    *slot = nullptr;
    call->payload[0] = (struct iovec){partition->ids, partition->row_count * sizeof(int64_t)};
    if (call->reply_payload.iov_len > 0) {
        call->on_reply = scatter_rows;
        call->context = call->reply_payload.iov_base;
        call->reply_payload = rows;
    } else {
        call->payload[1] = rows;
    }
    request->shape.extents[0] = (int64_t)partition->row_count;
}

static int partition_rows(const struct call *call, struct partition **partitions,
                          size_t shard_count)
{
    const int64_t *ids = call->payload[0].iov_base;
    const char *rows = call->payload[1].iov_base;
    size_t id_count = call->payload[0].iov_len / sizeof(int64_t);
    size_t row_size = (call->payload[1].iov_len + call->reply_payload.iov_len) / MAX(id_count, 1);
    AUTO_FREE size_t *row_counts = calloc(shard_count, sizeof(size_t));
    if (!row_counts)
        return fail_out_of_memory();
    for (size_t i = 0; i < id_count; i++)
        row_counts[get_shard_of_id(ids[i], shard_count)]++;
    for (size_t shard = 0; shard < shard_count; shard++)
        if (!(partitions[shard] = create_partition(row_counts[shard], row_size)))
            return fail("cannot partition %zu rows: out of memory", id_count);
    for (size_t i = 0; i < id_count; i++) {
        struct partition *partition = partitions[get_shard_of_id(ids[i], shard_count)];
        if (rows)
            memcpy(partition->rows + partition->row_count * row_size, rows + i * row_size,
                   row_size);
        partition->ids[partition->row_count] = ids[i];
        partition->source_indices[partition->row_count++] = i;
    }
    return 0;
}

/* An empty partition is sent too, so that every shard has the same update count for Adam. */
int submit_partitioned_request(rpcstack_vars *vars, struct submission *submission)
{
    if (submission->shard || vars->shard_count == 1)
        return submit_request(vars, submission);
    AUTO_FREE struct partition **partitions = calloc(vars->shard_count, sizeof(struct partition *));
    if (!partitions)
        return fail_out_of_memory();
    submission->specialize = assign_partition;
    submission->call.context = partitions;
    int status = partition_rows(&submission->call, partitions, vars->shard_count) < 0
                     ? -1
                     : submit_request(vars, submission);
    for (size_t i = 0; i < vars->shard_count; i++)
        free(partitions[i]);
    return status;
}
