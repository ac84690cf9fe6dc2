/* The requests that declare, change and read variables. */
#include "base/error.h"
#include "vars/protocol/hash.h"
#include "vars/server/handler.h"
#include "vars/store/apply.h"
#include "vars/store/gradients.h"

static struct variable *require_variable(const struct connection *connection)
{
    return store_require_variable(&connection->shard->store, connection->request.name);
}

/* For a request that uses a dense variable's value, which a lower rank may still replace. */
static enum readiness wait_for_initial_value(struct connection *connection)
{
    const struct trainer *declarer = find_awaited_declarer(connection);
    if (!declarer)
        return REQUEST_READY;
    if (declarer->state == TRAINER_DEAD)
        return fail("rank %zu died before it declared variable '%s'", declarer->rank,
                    connection->request.name);
    connection->shard->job.has_declaration_waiters = true;
    return REQUEST_WAITING;
}

static enum readiness create_change(struct connection *connection)
{
    if (!(connection->change = change_create(&connection->shard->store, &connection->request)))
        return REQUEST_REJECTED;
    if (connection->change->block)
        connection->payload = block_retain(connection->change->block);
    return REQUEST_READY;
}

static enum readiness prepare_declare(struct connection *connection)
{
    const struct shard *shard = connection->shard;
    const char *name = connection->request.name;
    if (store_check_declaration(&shard->store, &connection->request) < 0 ||
        (!store_find_variable(&shard->store, name) &&
         relocations_check_name(shard->relocations, name) < 0))
        return REQUEST_REJECTED;
    return create_change(connection);
}

static enum readiness prepare_send(struct connection *connection)
{
    enum readiness readiness = wait_for_open_step(connection);
    if (readiness == REQUEST_READY && connection->shard->is_async)
        readiness = wait_for_initial_value(connection);
    return readiness == REQUEST_READY ? create_change(connection) : readiness;
}

static enum readiness prepare_load(struct connection *connection)
{
    enum readiness readiness = wait_for_open_step(connection);
    return readiness == REQUEST_READY ? create_change(connection) : readiness;
}

/* The client cannot distinguish a table from a dense variable, which only one shard has. */
static enum readiness prepare_set_rate(struct connection *connection)
{
    const struct shard *shard = connection->shard;
    struct request *request = &connection->request;
    enum readiness readiness = wait_for_open_step(connection);
    if (readiness != REQUEST_READY)
        return readiness;
    if (!shard->is_async)
        request->rate_order = (double)(shard->step + 1);
    bool must_exist =
        !request->is_joint || !request->name ||
        get_shard_of_name(request->name, shard->position.count) == shard->position.index;
    return must_exist && !require_variable(connection) ? REQUEST_REJECTED
                                                       : create_change(connection);
}

static int execute_change(struct connection *connection)
{
    struct shard *shard = connection->shard;
    struct change *change = connection->change;
    enum operation operation = change->request.operation;
    block_release(&connection->payload);
    if (change_reserve_rows(change) < 0)
        return -1;
    if (connection->trainer->prepared_change)
        return fail("the previous change was neither committed nor withdrawn");
    connection->change = nullptr;
    if (operation == OPERATION_DECLARE || operation == OPERATION_LOAD)
        connections_wake(shard->connections); /* they may be waiting for this initial value */
    if (operation == OPERATION_SEND && !shard->is_async)
        store_add_gradient(&shard->store, change);
    else if (change->request.is_joint)
        connection->trainer->prepared_change = change;
    else
        return job_apply_change(shard, change);
    return 0;
}

/* Returns the variable if it has the expected kind and matches the request's tensor. */
static struct variable *require_matching_variable(const struct connection *connection,
                                                  bool is_table, size_t *row_count)
{
    struct variable *variable = require_variable(connection);
    return variable &&
                   variable_check_tensor(variable, &connection->request, is_table, row_count) == 0
               ? variable
               : nullptr;
}

static enum readiness prepare_get(struct connection *connection)
{
    enum readiness readiness = wait_for_step(connection);
    return readiness == REQUEST_READY ? wait_for_initial_value(connection) : readiness;
}

static int execute_get(struct connection *connection)
{
    size_t row_count;
    struct variable *variable = require_matching_variable(connection, false, &row_count);
    if (!variable)
        return -1;
    if (connection->trainer && variable->declarer_rank > 0) {
        variable->declarer_rank = 0;
        connections_wake(connection->shard->connections);
    }
    connection_set_reply_payload(connection, variable->value, variable->size);
    return shard_send_reply(connection, (struct reply){.offsets = variable->offsets});
}

static enum readiness prepare_prefetch(struct connection *connection)
{
    enum readiness readiness = wait_for_step(connection);
    if (readiness != REQUEST_READY)
        return readiness;
    size_t row_count;
    if (!require_matching_variable(connection, true, &row_count))
        return REQUEST_REJECTED;
    size_t size = row_count * sizeof(int64_t);
    if (connection->request.payload_size != (int64_t)size)
        return fail("the payload has %jd bytes, but %zu ids need %zu",
                    (intmax_t)connection->request.payload_size, row_count, size);
    if (block_reuse(&connection->shard->budget, &connection->payload_cache, size) < 0)
        return REQUEST_REJECTED;
    connection->payload = block_retain(connection->payload_cache);
    return REQUEST_READY;
}

static int execute_prefetch(struct connection *connection)
{
    size_t row_count;
    const struct variable *variable = require_matching_variable(connection, true, &row_count);
    if (!variable)
        return -1;
    char *rows = connection_allocate_reply_payload(connection, &connection->shard->budget,
                                                   row_count * variable->size);
    if (!rows)
        return -1;
    variable_read_rows(variable, (const int64_t *)connection->payload->data, row_count, rows);
    return 0;
}

static struct variable_record get_record_without_offsets(const struct variable *variable)
{
    struct variable_record record = variable_get_record(variable);
    record.offsets = (struct sequence_offsets){};
    return record;
}

static int execute_variables(struct connection *connection)
{
    const struct store *store = &connection->shard->store;
    const char *name = connection->request.name;
    const struct variable *named = store_find_variable(store, name);
    AUTO_FREE struct variable_record *records =
        check_allocation(calloc((name ? 0 : store_count_variables(store)) + 1, sizeof *records));
    size_t count = 0;
    if (named)
        records[count++] = get_record_without_offsets(named);
    if (!name)
        FOR_EACH_VARIABLE (store, variable)
            records[count++] = get_record_without_offsets(variable);
    return shard_send_reply(connection, (struct reply){.variables = {records, count}});
}

/* A row's index never changes, so a table can be listed in ranges while it grows. */
static int execute_ids(struct connection *connection)
{
    const struct variable *variable = require_variable(connection);
    if (!variable)
        return -1;
    const struct table *table = &variable->table;
    uint64_t first_row = (uint64_t)connection->request.first_row,
             count = (uint64_t)connection->request.row_count;
    if (first_row > table->row_count || count > table->row_count - first_row)
        return fail("%ju rows from row %ju exceed the table's %zu rows", (uintmax_t)count,
                    (uintmax_t)first_row, table->row_count);
    int64_t *ids = (int64_t *)connection_allocate_reply_payload(
        connection, &connection->shard->budget, (size_t)count * sizeof(int64_t));
    for (size_t i = 0; ids && i < count; i++)
        ids[i] = table_get_id(table, (int64_t)(first_row + i));
    return ids ? 0 : -1;
}

const struct handler variable_handlers[] = {
    {OPERATION_SEND, ACCESS_TRAINER, prepare_send, execute_change},
    {OPERATION_GET, ACCESS_READ, prepare_get, execute_get},
    {OPERATION_PREFETCH, ACCESS_READ, prepare_prefetch, execute_prefetch},
    {OPERATION_DECLARE, ACCESS_TRAINER, prepare_declare, execute_change},
    {OPERATION_LOAD, ACCESS_TRAINER, prepare_load, execute_change},
    {OPERATION_SET_RATE, ACCESS_TRAINER, prepare_set_rate, execute_change},
    {OPERATION_VARIABLES, ACCESS_READ, wait_for_step, execute_variables},
    {OPERATION_IDS, ACCESS_READ, wait_for_step, execute_ids},
    {},
};
