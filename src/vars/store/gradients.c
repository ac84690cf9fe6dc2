/* Sums gradients, and passes them to the optimizer. */
#include "vars/store/gradients.h"

#include "vars/protocol/hash.h"

#include <math.h>
#include <utlist.h>

enum { PREFETCH_DISTANCE = 16 };

static void update_dense(struct variable *variable, const struct optimizer *optimizer,
                         size_t trainer_count)
{
    struct change *first = variable->gradients, *other;
    size_t sender_count;
    DL_COUNT(first, other, sender_count);
    bool assigns = optimizer->rule == RULE_ASSIGN;
    /* A missing gradient counts as zero, but a missing assignment does not. */
    size_t divisor = assigns ? sender_count : trainer_count;
    if (assigns)
        variable_set_offsets(variable, &first->request.offsets);
    if (assigns && (sender_count == 1 || !variable->arithmetic)) {
        struct block *old_value = variable->value; /* swapping the blocks avoids a copy */
        variable->value = first->block;
        first->block = old_value;
        return;
    }
    block_unshare(&variable->value);
    size_t state_count = get_optimizer_state_count(optimizer->rule);
    /* In chunks, so that the sum stays in the cache and each gradient is read once. */
    alignas(64) char sum[KIB(16)];
    for (size_t offset = 0; offset < variable->size; offset += sizeof sum) {
        size_t size = MIN(sizeof sum, variable->size - offset);
        size_t element_count = size / (variable->spec.dtype.bits / 8);
        memcpy(sum, first->block->data + offset, size);
        DL_FOREACH (first->next, other)
            variable->arithmetic->add(sum, other->block->data + offset, element_count);
        variable->arithmetic->update(optimizer, variable->value->data + offset,
                                     variable->optimizer_state->data + (state_count ? offset : 0),
                                     state_count > 1 ? variable->size : 0, sum, divisor,
                                     element_count);
    }
}

/* The gradient of one row. It accumulates in the payload where the row first appears. */
struct row_gradient {
    char *sum;
    const struct change *last_contributor;
    uint32_t row_index, term_count;
};

struct row_merger {
    struct row_gradient *rows;
    size_t row_count;
    uint32_t *buckets; /* a hash table of indices in `rows`, plus one */
    size_t bucket_mask;
};

static void merge_gradient(const struct variable *variable, const struct change *gradient,
                           struct row_merger *merger)
{
    const uint32_t *row_indices = change_get_row_indices(gradient);
    char *values = change_get_rows(gradient);
    for (size_t i = 0; i < gradient->row_count; i++, values += variable->size) {
        size_t bucket = (size_t)hash_u64(row_indices[i]) & merger->bucket_mask;
        while (merger->buckets[bucket] &&
               merger->rows[merger->buckets[bucket] - 1].row_index != row_indices[i])
            bucket = (bucket + 1) & merger->bucket_mask;
        if (!merger->buckets[bucket]) {
            merger->rows[merger->row_count] =
                (struct row_gradient){values, gradient, row_indices[i], 1};
            merger->buckets[bucket] = (uint32_t)++merger->row_count;
            continue;
        }
        struct row_gradient *row = &merger->rows[merger->buckets[bucket] - 1];
        if (variable->spec.rule == RULE_ASSIGN && row->last_contributor != gradient &&
            row->last_contributor->request.rank == gradient->request.rank)
            continue; /* a later send of the same rank has assigned this row */
        row->last_contributor = gradient;
        row->term_count++;
        variable->arithmetic->add(row->sum, values, variable->element_count);
    }
}

/* Merges one rank's sends, and returns the last. Assignments are merged in reverse order. */
static const struct change *merge_rank(const struct variable *variable, const struct change *first,
                                       struct row_merger *merger)
{
    const struct change *last = first;
    while (last->next && last->next->request.rank == first->request.rank)
        last = last->next;
    bool is_reversed = variable->spec.rule == RULE_ASSIGN;
    for (const struct change *gradient = is_reversed ? last : first;;
         gradient = is_reversed ? gradient->prev : gradient->next) {
        merge_gradient(variable, gradient, merger);
        if (gradient == (is_reversed ? first : last))
            return last;
    }
}

static void update_table(struct variable *variable, const struct optimizer *optimizer,
                         size_t trainer_count)
{
    size_t total_row_count = 0, bucket_count = 16;
    struct change *gradient;
    DL_FOREACH (variable->gradients, gradient) {
        change_add_rows(gradient);
        total_row_count += gradient->row_count;
    }
    while (bucket_count < 2 * total_row_count)
        bucket_count *= 2;
    AUTO_FREE struct row_gradient *rows =
        check_allocation(reallocarray(nullptr, total_row_count + 1, sizeof *rows));
    AUTO_FREE uint32_t *buckets = check_allocation(calloc(bucket_count, sizeof(uint32_t)));
    struct row_merger merger = {rows, 0, buckets, bucket_count - 1};
    for (const struct change *first = variable->gradients; first;)
        first = merge_rank(variable, first, &merger)->next;
    size_t row_count = merger.row_count;
    const struct table *table = &variable->table;
    for (size_t i = 0; i < row_count; i++) {
        table_prefetch_row(table, rows[MIN(i + PREFETCH_DISTANCE, row_count - 1)].row_index);
        char *row = table_get_row(table, rows[i].row_index);
        size_t divisor = optimizer->rule == RULE_ASSIGN ? rows[i].term_count : trainer_count;
        variable->arithmetic->update(optimizer, row, row + variable->size, variable->size,
                                     rows[i].sum, divisor, variable->element_count);
    }
}

void store_add_gradient(struct store *store, struct change *gradient)
{
    struct variable *variable = gradient->variable;
    if (!variable->gradients)
        DL_APPEND(store->with_gradients, variable);
    struct change *previous = variable->gradients ? variable->gradients->prev : nullptr;
    while (previous && previous->request.rank > gradient->request.rank)
        previous = previous == variable->gradients ? nullptr : previous->prev;
    /* A dense variable holds at most one gradient for each rank. */
    bool is_repeated =
        previous && previous->request.rank == gradient->request.rank && !variable->spec.is_table;
    if (is_repeated && variable->spec.rule != RULE_ASSIGN) {
        variable->arithmetic->add(previous->block->data, gradient->block->data,
                                  variable->element_count);
        change_recycle(gradient);
        return;
    }
    DL_APPEND_ELEM(variable->gradients, previous, gradient);
    if (is_repeated) {
        DL_DELETE(variable->gradients, previous);
        change_recycle(previous);
    }
}

static void discard_gradients(struct variable *variable, int64_t rank, int64_t serial)
{
    struct change *gradient, *next;
    DL_FOREACH_SAFE (variable->gradients, gradient, next)
        if ((rank == ANY_RANK || gradient->request.rank == rank) &&
            (serial == ANY_SERIAL || gradient->request.serial == serial)) {
            DL_DELETE(variable->gradients, gradient);
            change_discard(gradient);
        }
}

void store_discard_gradients(struct store *store, int64_t rank, int64_t serial)
{
    struct variable *variable, *next;
    DL_FOREACH_SAFE (store->with_gradients, variable, next) {
        discard_gradients(variable, rank, serial);
        if (!variable->gradients)
            DL_DELETE(store->with_gradients, variable);
    }
}

static void update_variable(struct variable *variable, size_t trainer_count)
{
    const struct variable_spec *spec = &variable->spec;
    struct optimizer optimizer = {spec->rule, variable->rate, spec->beta1, spec->beta2,
                                  spec->epsilon};
    double update_count = (double)++variable->update_count;
    optimizer.step_size = variable->rate / (1 - pow(spec->beta1, update_count));
    optimizer.second_moment_correction = 1 / sqrt(1 - pow(spec->beta2, update_count));
    variable->declarer_rank = 0;
    if (spec->is_table)
        update_table(variable, &optimizer, trainer_count);
    else
        update_dense(variable, &optimizer, trainer_count);
    struct change *gradient, *next;
    DL_FOREACH_SAFE (variable->gradients, gradient, next)
        change_recycle(gradient);
    variable->gradients = nullptr;
}

void store_apply_gradients(struct store *store, size_t trainer_count)
{
    struct variable *variable;
    DL_FOREACH (store->with_gradients, variable)
        update_variable(variable, trainer_count);
    store->with_gradients = nullptr;
}
