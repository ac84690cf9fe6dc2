/* Builds changes to float32 variables, as the server would after decoding a request. */
#pragma once

#include "unit.h"

#include "vars/store/apply.h"
#include "vars/store/gradients.h"

constexpr DLDataType FLOAT32 = {kDLFloat, 32, 1};
enum { ROW_WIDTH = 2 };

/* `name` and `spec` are copied. Returns nullptr if the store rejects the change. */
static inline struct change *create_change(struct store *store, struct request request,
                                           const int64_t *ids, const float *values)
{
    request.name = copy_string(request.name);
    if (request.spec)
        request.spec = memcpy(NEW(struct variable_spec), request.spec, sizeof *request.spec);
    struct change *change = change_create(store, &request);
    codec_clear(&request_schema, &request);
    if (!change)
        return nullptr;
    size_t ids_size = change->row_count * sizeof *ids;
    if (ids)
        memcpy(change->block->data, ids, ids_size);
    if (values)
        memcpy(change_get_rows(change), values, change->payload_size - ids_size);
    if (change_reserve_rows(change) == 0)
        return change;
    change_discard(change);
    return nullptr;
}

static inline struct change *create_declaration(struct store *store, const char *name,
                                                bool is_table, enum rule_kind rule)
{
    struct variable_spec spec = {
        is_table, FLOAT32, {1, {ROW_WIDTH}}, rule, rule != RULE_ASSIGN, 0.9, 0.999, 1e-8};
    return create_change(
        store, (struct request){.operation = OPERATION_DECLARE, .name = name, .spec = &spec},
        nullptr, nullptr);
}

static inline int declare_variable(struct store *store, const char *name, bool is_table,
                                   enum rule_kind rule)
{
    return store_apply_change(store, create_declaration(store, name, is_table, rule));
}

/* Without `ids`, it is for a dense variable. */
static inline struct change *create_send(struct store *store, const char *name, int64_t rank,
                                         const int64_t *ids, size_t row_count, const float *values)
{
    struct request request = {
        .payload_size =
            (int64_t)(row_count * (ROW_WIDTH * sizeof(float) + (ids ? sizeof *ids : 0))),
        .operation = OPERATION_SEND,
        .rank = rank,
        .name = name,
        .dtype = FLOAT32,
        .shape = ids ? (struct shape){2, {(int64_t)row_count, ROW_WIDTH}}
                     : (struct shape){1, {ROW_WIDTH}},
        .has_ids = ids != nullptr,
    };
    return create_change(store, request, ids, values);
}

static inline struct change *create_rate_change(struct store *store, const char *name, int64_t rank,
                                                double order, double rate)
{
    struct request request = {.operation = OPERATION_SET_RATE,
                              .rank = rank,
                              .name = name,
                              .rate = rate,
                              .rate_order = order};
    return create_change(store, request, nullptr, nullptr);
}

/* The first element of a dense variable, or of a table's row. */
static inline float read_element(const struct store *store, const char *name, int64_t id)
{
    const struct variable *variable = store_find_variable(store, name);
    float values[ROW_WIDTH];
    assert_non_null(variable);
    if (variable->spec.is_table)
        variable_read_rows(variable, &id, 1, (char *)values);
    else
        memcpy(values, variable->value->data, sizeof values);
    return values[0];
}

static inline void assert_clear_releases_memory(struct store *store)
{
    store_discard_gradients(store, ANY_RANK, ANY_SERIAL);
    store_clear(store);
    assert_int_equal(store->budget->used, 0);
}
