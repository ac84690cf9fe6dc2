/* The public calls that list the variables and export a table. */
#include "base/error.h"
#include "vars/client/queue.h"
#include "vars/protocol/hash.h"

#include <stdio.h>

/* The most that one request of an export makes a shard allocate. */
constexpr size_t CHUNK_SIZE = KIB(256);

static double mark_explicit_zero(double parameter)
{
    return parameter == 0 ? RPCSTACK_ZERO : parameter;
}

/* The result must be valid in a declaration, so it omits parameters that its rule does not use. */
static rpcstack_var_spec convert_to_public_spec(const struct variable_record *record)
{
    const struct variable_spec *spec = record->spec;
    return (rpcstack_var_spec){
        .is_table = spec->is_table,
        .rule = rule_names[spec->rule],
        .rate = spec->rule >= RULE_SGD ? mark_explicit_zero(record->rate) : 0,
        .beta1 = spec->rule >= RULE_ADAM ? mark_explicit_zero(spec->beta1) : 0,
        .beta2 = spec->rule >= RULE_ADAM ? mark_explicit_zero(spec->beta2) : 0,
        .epsilon = spec->rule >= RULE_ADAGRAD ? mark_explicit_zero(spec->epsilon) : 0,
        .scale = spec->scale,
        .seed = (uint64_t)spec->seed,
    };
}

static rpcstack_var_info convert_to_info(const struct variable_record *record,
                                         const struct shard_link *shard)
{
    rpcstack_var_info info = {
        .endpoint = record->is_pinned ? shard->endpoint : nullptr,
        .spec = convert_to_public_spec(record),
        .dtype = record->spec->dtype,
        .ndim = (int)record->spec->shape.dimension_count,
        .rows = record->row_count,
    };
    snprintf(info.name, sizeof info.name, "%s", record->name);
    memcpy(info.shape, record->spec->shape.extents, sizeof info.shape);
    return info;
}

static int compare_by_name_and_endpoint(const void *left, const void *right)
{
    const rpcstack_var_info *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : strcmp(a->endpoint ? a->endpoint : "", b->endpoint ? b->endpoint : "");
}

int64_t rpcstack_vars_variables(rpcstack_vars *vars, rpcstack_var_info **list, double timeout)
{
    AUTO_REPLY_SET replies = {};
    if (query_shards(vars, nullptr, (struct request){.operation = OPERATION_VARIABLES}, timeout,
                     &replies) < 0)
        return -1;
    size_t record_count = 0, variable_count = 0;
    for (size_t i = 0; i < replies.count; i++)
        record_count += replies.items[i].variables.count;
    rpcstack_var_info *infos = calloc(record_count + 1, sizeof *infos), *next = infos;
    if (!infos)
        return fail_out_of_memory();
    for (size_t i = 0; i < replies.count; i++)
        for (size_t j = 0; j < replies.items[i].variables.count; j++)
            *next++ = convert_to_info(&replies.items[i].variables.items[j], &vars->shards[i]);
    qsort(infos, record_count, sizeof *infos, compare_by_name_and_endpoint);
    for (size_t i = 0; i < record_count; i++)
        if (variable_count > 0 &&
            compare_by_name_and_endpoint(&infos[variable_count - 1], &infos[i]) == 0)
            infos[variable_count - 1].rows += infos[i].rows; /* one table, on several shards */
        else
            infos[variable_count++] = infos[i];
    *list = infos;
    return (int64_t)variable_count;
}

/* One allocation: this struct, then the ids, then the rows. */
struct exported_table {
    rpcstack_var variable;
    int64_t shape[2];
    int64_t ids[];
};

static size_t get_shard_row_count(const struct reply_set *listings, size_t shard_index)
{
    const struct reply *listing = &listings->items[shard_index];
    return listing->variables.count > 0 ? (size_t)listing->variables.items->row_count : 0;
}

/* *only_shard becomes the table's shard if just one has it, and otherwise nullptr. */
static struct exported_table *allocate_table(rpcstack_vars *vars, const struct reply_set *listings,
                                             const char *name, struct shard_link **only_shard)
{
    const struct variable_record *record = nullptr;
    size_t holder_count = 0;
    uint64_t row_count = 0;
    for (size_t i = 0; i < listings->count; i++)
        if (listings->items[i].variables.count > 0) {
            record = listings->items[i].variables.items;
            row_count += get_shard_row_count(listings, i);
            *only_shard = holder_count++ == 0 ? &vars->shards[i] : nullptr;
        }
    if (!record)
        return fail_null("export %s: no such variable has been declared", name);
    const struct variable_spec *spec = record->spec;
    if (!spec->is_table)
        return fail_null("export %s: a dense variable is read with get", name);
    if (holder_count > 1 && record->is_pinned)
        return fail_null(
            "export %s: several shards have a separate table of this name; name an endpoint", name);
    int64_t width = spec->shape.extents[0];
    uint64_t size = row_count * (sizeof(int64_t) + (uint64_t)width * (spec->dtype.bits / 8));
    struct exported_table *table =
        size < SIZE_MAX / 2 ? malloc(sizeof *table + (size_t)size) : nullptr;
    if (!table)
        return fail_null("export %s: out of memory for %ju rows", name, (uintmax_t)row_count);
    table->shape[0] = (int64_t)row_count;
    table->shape[1] = width;
    table->variable = (rpcstack_var){
        {table->ids + row_count, {kDLCPU, 0}, 2, spec->dtype, table->shape}, table->ids};
    return table;
}

static int fetch_ids(rpcstack_vars *vars, const struct reply_set *listings, const char *name,
                     int64_t *ids, double timeout)
{
    int status = 0;
    for (size_t i = 0; i < vars->shard_count; i++) {
        size_t row_count = get_shard_row_count(listings, i);
        for (size_t first_row = 0, count; status == 0 && first_row < row_count;
             first_row += count) {
            count = MIN(CHUNK_SIZE / sizeof *ids, row_count - first_row);
            struct request request = {.operation = OPERATION_IDS,
                                      .name = name,
                                      .first_row = (int64_t)first_row,
                                      .row_count = (int64_t)count};
            status = submit_request(
                vars, &(struct submission){request,
                                           {.reply_payload = {ids, count * sizeof *ids}},
                                           &vars->shards[i],
                                           timeout});
            ids += count;
        }
    }
    return wait_for_calls(vars) < 0 ? -1 : status;
}

static int check_id_placement(const struct reply_set *listings, const char *name,
                              const int64_t *ids)
{
    for (size_t i = 0; i < listings->count; i++)
        for (const int64_t *end = ids + get_shard_row_count(listings, i); ids < end; ids++)
            if (get_shard_of_id(*ids, listings->count) != i)
                return fail(
                    "export %s: row %jd was sent to a named endpoint; export from each endpoint",
                    name, (intmax_t)*ids);
    return 0;
}

static int compare_ids(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static int fetch_rows(rpcstack_vars *vars, const char *endpoint, const char *name,
                      struct exported_table *table, double timeout)
{
    size_t row_size = (size_t)table->shape[1] * (table->variable.tensor.dtype.bits / 8);
    int64_t rows_per_chunk = (int64_t)MAX(CHUNK_SIZE / MAX(row_size, sizeof(int64_t)), 1);
    for (int64_t first_row = 0; first_row < table->shape[0]; first_row += rows_per_chunk) {
        int64_t shape[] = {MIN(rows_per_chunk, table->shape[0] - first_row), table->shape[1]};
        rpcstack_var ids = {{table->ids + first_row, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, shape}};
        rpcstack_var rows = {table->variable.tensor};
        rows.tensor.byte_offset = (uint64_t)first_row * row_size;
        rows.tensor.shape = shape;
        int status = rpcstack_vars_prefetch(vars, endpoint, name, &ids, &rows, timeout);
        if (wait_for_calls(vars) < 0 || status < 0)
            return -1;
    }
    return 0;
}

int rpcstack_vars_export(rpcstack_vars *vars, const char *endpoint, const char *name,
                         rpcstack_var **table, double timeout)
{
    AUTO_REPLY_SET listings = {};
    struct shard_link *only_shard;
    if (select_shard(vars, endpoint, nullptr, &only_shard) < 0 || check_variable_name(name) < 0 ||
        query_shards(vars, only_shard,
                     (struct request){.operation = OPERATION_VARIABLES, .name = name}, timeout,
                     &listings) < 0)
        return -1;
    AUTO_FREE struct exported_table *exported = allocate_table(vars, &listings, name, &only_shard);
    if (!exported || fetch_ids(vars, &listings, name, exported->ids, timeout) < 0 ||
        (!only_shard && check_id_placement(&listings, name, exported->ids) < 0))
        return -1;
    qsort(exported->ids, (size_t)exported->shape[0], sizeof(int64_t), compare_ids);
    if (fetch_rows(vars, only_shard ? only_shard->endpoint : nullptr, name, exported, timeout) < 0)
        return -1;
    *table = &exported->variable;
    exported = nullptr;
    return 0;
}
