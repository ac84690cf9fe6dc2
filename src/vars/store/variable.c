/* Validates, creates and reads a variable. */
#include "vars/store/variable.h"

#include "base/error.h"
#include "vars/protocol/hash.h"

#include <stdckdint.h>
#include <stdio.h>

constexpr size_t ROW_SIZE_MAX = MIB(1);
constexpr uint64_t TENSOR_SIZE_MAX = MIN(VARS_PAYLOAD_MAX, SIZE_MAX / 4);

static const struct arithmetic *get_arithmetic(DLDataType dtype)
{
    if (dtype.code != kDLFloat)
        return nullptr;
    return dtype.bits == 32 ? &float_arithmetic : dtype.bits == 64 ? &double_arithmetic : nullptr;
}

static int check_layout(const struct variable_spec *spec, size_t *size)
{
    if (spec->dtype.bits < 8 || spec->dtype.bits > 128 || spec->dtype.bits % 8)
        return fail("an element must have 1 to 16 whole bytes, not %d bits", spec->dtype.bits);
    if (spec->is_table && spec->shape.dimension_count != 1)
        return fail("a table's row must have 1 dimension, not %zu", spec->shape.dimension_count);
    uint64_t total_size = spec->dtype.bits / 8;
    for (size_t i = 0; i < spec->shape.dimension_count; i++) {
        int64_t extent = spec->shape.extents[i];
        if (extent < spec->is_table)
            return fail("dimension %zu has the invalid extent %jd", i, (intmax_t)extent);
        if (ckd_mul(&total_size, total_size, extent) ||
            total_size > (spec->is_table ? ROW_SIZE_MAX : TENSOR_SIZE_MAX))
            return fail("the shape exceeds the limit of 256 GiB for a tensor, or 1 MiB for a row");
    }
    *size = (size_t)total_size;
    return 0;
}

int variable_check_spec(const struct variable_spec *spec, size_t *size)
{
    if (check_layout(spec, size) < 0)
        return -1;
    if (!get_arithmetic(spec->dtype) &&
        (spec->rule != RULE_ASSIGN || spec->is_table || spec->scale != 0))
        return fail("tables, update rules and random values need float32 or float64");
    if (spec->rule != RULE_ASSIGN && !(spec->rate >= 0 && spec->epsilon >= 0 && spec->beta1 >= 0 &&
                                       spec->beta1 < 1 && spec->beta2 >= 0 && spec->beta2 < 1))
        return fail(
            "rate %g, epsilon %g, beta1 %g and beta2 %g must not be negative, and the betas "
            "must be below 1",
            spec->rate, spec->epsilon, spec->beta1, spec->beta2);
    return 0;
}

/* The struct, the name and a share of the hash table's buckets. */
static size_t get_fixed_cost(const char *name)
{
    return sizeof(struct variable) + strlen(name) + 1 + sizeof(UT_hash_bucket) +
           2 * ALLOCATION_OVERHEAD;
}

struct variable *variable_create(const char *name, const struct variable_spec *spec,
                                 struct budget *budget, progress_callback *on_progress)
{
    size_t size;
    if (check_variable_name(name) < 0 || variable_check_spec(spec, &size) < 0 ||
        budget_reserve(budget, get_fixed_cost(name)) < 0)
        return nullptr;
    struct variable *variable = NEW(struct variable);
    *variable = (struct variable){
        .name = copy_string(name),
        .spec = *spec,
        .element_count = size / (spec->dtype.bits / 8),
        .size = size,
        .arithmetic = get_arithmetic(spec->dtype),
        .random_key = hash_u64(hash_name(name) ^ hash_u64((uint64_t)spec->seed)),
        .rate = spec->rate,
        .budget = budget,
    };
    if (spec->is_table)
        table_init(&variable->table, variable_get_row_size(variable, spec->rule), budget,
                   on_progress);
    return variable;
}

int variable_allocate(struct variable *variable)
{
    size_t state_size = variable->size * get_optimizer_state_count(variable->spec.rule);
    if (variable->spec.is_table)
        return 0;
    if (!(variable->value = block_create(variable->budget, variable->size)) ||
        !(variable->optimizer_state = block_create(variable->budget, state_size)))
        return -1;
    memset(variable->optimizer_state->data, 0, state_size);
    return 0;
}

void variable_free(struct variable *variable)
{
    if (!variable)
        return;
    for (struct block *block; (block = variable->free_blocks); block_release(&block))
        variable->free_blocks = block->next;
    table_clear(&variable->table);
    block_release(&variable->value);
    block_release(&variable->optimizer_state);
    variable_set_offsets(variable, &(struct sequence_offsets){});
    budget_release(variable->budget, get_fixed_cost(variable->name));
    free(variable->name);
    free(variable);
}

size_t get_offsets_size(const struct sequence_offsets *offsets)
{
    size_t size = 0;
    for (size_t i = 0; i < offsets->level_count; i++)
        size += offsets->levels[i].count * sizeof(int64_t) + ALLOCATION_OVERHEAD;
    return size;
}

struct sequence_offsets variable_take_offsets(struct variable *variable)
{
    struct sequence_offsets offsets = variable->offsets;
    variable->offsets = (struct sequence_offsets){};
    budget_release(variable->budget, get_offsets_size(&offsets));
    return offsets;
}

void variable_set_offsets(struct variable *variable, struct sequence_offsets *offsets)
{
    struct sequence_offsets old_offsets = variable_take_offsets(variable);
    sequence_offsets_clear(&old_offsets);
    variable->budget->used += get_offsets_size(offsets);
    variable->offsets = *offsets;
    *offsets = (struct sequence_offsets){};
}

struct variable_record variable_get_record(const struct variable *variable)
{
    return (struct variable_record){
        .name = variable->name,
        .spec = &variable->spec,
        .update_count = variable->update_count,
        .row_count = (int64_t)variable->table.row_count,
        .rate = variable->rate,
        .is_pinned = variable->is_pinned,
        .declarer_rank = (int64_t)variable->declarer_rank,
        .offsets = variable->offsets,
        .rate_order = variable->job.rate_order,
        .rate_setter_rank = (int64_t)variable->job.rate_setter_rank,
    };
}

char *format_tensor_type(DLDataType dtype, const struct shape *shape, bool is_table)
{
    static const char *const type_names[] = {"int",    "uint",    "float", "handle",
                                             "bfloat", "complex", "bool"};
    char extents[VARS_DIMENSIONS_MAX * 24] = "", *end = extents;
    for (size_t i = 0; i < shape->dimension_count; i++)
        end += sprintf(end, "%s%jd", i ? ", " : "", (intmax_t)shape->extents[i]);
    return format_string("%s%d [%s%s]",
                         dtype.code < COUNT(type_names) ? type_names[dtype.code] : "type",
                         dtype.bits, is_table ? "rows, " : "", extents);
}

bool variable_has_type(const struct variable *variable, DLDataType dtype, const struct shape *shape)
{
    const struct variable_spec *spec = &variable->spec;
    return dtype.code == spec->dtype.code && dtype.bits == spec->dtype.bits &&
           shape->dimension_count == spec->shape.dimension_count &&
           memcmp(shape->extents, spec->shape.extents, shape->dimension_count * sizeof(int64_t)) ==
               0;
}

int variable_check_tensor(const struct variable *variable, const struct request *request,
                          bool has_ids, size_t *row_count)
{
    const struct variable_spec *spec = &variable->spec;
    if (spec->is_table != has_ids)
        return fail(has_ids ? "variable '%s' is dense, so it takes no ids"
                            : "variable '%s' is a table, so it needs ids",
                    variable->name);
    const struct shape *shape = &request->shape;
    uint64_t count = spec->is_table ? (uint64_t)shape->extents[0] : 0;
    struct shape row_shape = {shape->dimension_count == 2, {shape->extents[1]}};
    *row_count = (size_t)count;
    if (variable_has_type(variable, request->dtype, spec->is_table ? &row_shape : shape) &&
        count <= INT32_MAX && count * (variable->size + sizeof(int64_t)) <= TENSOR_SIZE_MAX)
        return 0;
    AUTO_FREE char *actual = format_tensor_type(request->dtype, shape, false);
    AUTO_FREE char *expected = format_tensor_type(spec->dtype, &spec->shape, spec->is_table);
    return fail("the tensor is %s, but the variable is %s", actual, expected);
}

static void initialize_row(const struct variable *variable, int64_t id, void *row)
{
    uint64_t key = hash_u64(variable->random_key ^ hash_u64((uint64_t)id));
    variable->arithmetic->initialize(row, variable->element_count, key, variable->spec.scale);
}

void variable_read_rows(const struct variable *variable, const int64_t *ids, size_t count,
                        char *rows)
{
    const struct table *table = &variable->table;
    int64_t indices[TABLE_BATCH_SIZE];
    for (size_t start = 0; start < count; start += COUNT(indices)) {
        size_t batch_size = MIN(COUNT(indices), count - start);
        table_find_rows(table, ids + start, batch_size, indices);
        for (size_t i = 0; i < batch_size; i++, rows += variable->size)
            if (indices[i] == NO_ROW)
                initialize_row(variable, ids[start + i], rows);
            else
                memcpy(rows, table_get_row(table, indices[i]), variable->size);
    }
}

int64_t variable_add_row(struct variable *variable, int64_t id)
{
    size_t old_row_count = variable->table.row_count;
    int64_t index = table_add_row(&variable->table, id);
    if (variable->table.row_count > old_row_count)
        initialize_row(variable, id, table_get_row(&variable->table, index));
    return index;
}
