/* Validates a change, and manages its memory. */
#include "vars/store/change.h"

#include "base/error.h"

enum { PREFETCH_DISTANCE = 16 };
constexpr uint32_t NO_ROW_INDEX = (uint32_t)NO_ROW;

static int prepare_values(struct store *store, struct change *change, const struct request *request)
{
    struct variable *variable = change->variable = store_require_variable(store, request->name);
    if (!variable ||
        variable_check_tensor(variable, request, request->has_ids, &change->row_count) < 0)
        return -1;
    change->payload_size = variable->spec.is_table
                               ? change->row_count * (sizeof(int64_t) + variable->size)
                               : variable->size;
    if (request->payload_size != (int64_t)change->payload_size)
        return fail("the payload has %jd bytes, but its tensor needs %zu",
                    (intmax_t)request->payload_size, change->payload_size);
    size_t overhead = sizeof *change + strlen(request->name) + 2 * ALLOCATION_OVERHEAD +
                      get_offsets_size(&request->offsets);
    if (budget_reserve(store->budget, overhead) < 0)
        return -1;
    change->overhead = overhead;
    if ((change->block = variable->free_blocks))
        variable->free_blocks = change->block->next;
    return block_reuse(store->budget, &change->block,
                       change->payload_size + change->row_count * sizeof(uint32_t));
}

static int prepare_rate(struct store *store, struct change *change, const struct request *request)
{
    change->variable = store_find_variable(store, request->name);
    if (change->variable && change->variable->spec.rule == RULE_ASSIGN)
        return fail("variable '%s' has the rule assign, which has no rate", request->name);
    return request->rate >= 0 ? 0 : fail("rate %g must not be negative", request->rate);
}

static int prepare_declaration(struct store *store, struct change *change,
                               const struct request *request)
{
    const struct variable *existing = store_find_variable(store, request->name);
    if (existing && request->spec && variable_adopts_rule(existing, request->spec))
        return table_check_widening(&existing->table,
                                    variable_get_row_size(existing, request->spec->rule));
    if (request->payload_size == 0 ||
        (existing && existing->declarer_rank <= (size_t)request->rank))
        return 0;
    change->payload_size = (size_t)MIN((uint64_t)request->payload_size, SIZE_MAX);
    return (change->block = block_create(store->budget, change->payload_size)) ? 0 : -1;
}

static int prepare_change(struct store *store, struct change *change, const struct request *request)
{
    switch (request->operation) {
    case OPERATION_SEND:
    case OPERATION_LOAD:
        return prepare_values(store, change, request);
    case OPERATION_SET_RATE:
        return prepare_rate(store, change, request);
    case OPERATION_DECLARE:
        return prepare_declaration(store, change, request);
    default:
        return fail("operation '%s' does not change a variable",
                    operation_names[request->operation]);
    }
}

struct change *change_create(struct store *store, struct request *request)
{
    struct change *change = NEW(struct change);
    if (check_variable_name(request->name) < 0 || prepare_change(store, change, request) < 0) {
        change_discard(change);
        return nullptr;
    }
    change->request = *request;
    *request = (struct request){};
    return change;
}

int change_reserve_rows(struct change *change)
{
    if (change->row_count == 0)
        return 0;
    struct table *table = &change->variable->table;
    uint32_t *row_indices = change_get_row_indices(change);
    size_t new_row_count = 0;
    int64_t batch[TABLE_BATCH_SIZE];
    for (size_t start = 0; start < change->row_count; start += COUNT(batch)) {
        size_t batch_size = MIN(COUNT(batch), change->row_count - start);
        table_find_rows(table, change_get_ids(change) + start, batch_size, batch);
        for (size_t i = 0; i < batch_size; i++) {
            row_indices[start + i] = (uint32_t)batch[i];
            new_row_count += batch[i] == NO_ROW;
        }
    }
    if (table_reserve_rows(table, new_row_count) < 0)
        return -1;
    change->reserved_row_count = new_row_count;
    return 0;
}

void change_add_rows(struct change *change)
{
    if (change->reserved_row_count == 0)
        return;
    struct table *table = &change->variable->table;
    const int64_t *ids = change_get_ids(change);
    uint32_t *row_indices = change_get_row_indices(change);
    size_t old_row_count = table->row_count;
    for (size_t i = 0; i < change->row_count; i++)
        if (row_indices[i] == NO_ROW_INDEX) {
            table_prefetch_bucket(table, ids[MIN(i + PREFETCH_DISTANCE, change->row_count - 1)]);
            row_indices[i] = (uint32_t)variable_add_row(change->variable, ids[i]);
        }
    table_release_rows(table, change->reserved_row_count - (table->row_count - old_row_count));
    change->reserved_row_count = 0;
}

void change_recycle(struct change *change)
{
    if (change->request.operation == OPERATION_SEND) {
        change->block->next = change->variable->free_blocks;
        change->variable->free_blocks = change->block;
        change->block = nullptr;
    }
    change_discard(change);
}

void change_discard(struct change *change)
{
    if (!change)
        return;
    if (change->reserved_row_count > 0) {
        table_release_rows(&change->variable->table, change->reserved_row_count);
        table_shrink_index(&change->variable->table);
    }
    if (change->overhead > 0)
        budget_release(change->variable->budget, change->overhead);
    block_release(&change->block);
    codec_clear(&request_schema, &change->request);
    free(change);
}
