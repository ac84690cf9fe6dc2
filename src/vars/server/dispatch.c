/* Finds a request's handler, and checks that the connection may use it. */
#include "vars/server/dispatch.h"

#include "base/error.h"

static const struct handler *find_handler(enum operation operation)
{
    const struct handler *const tables[] = {variable_handlers, job_handlers, opening_handlers};
    for (size_t i = 0; i < COUNT(tables); i++)
        for (const struct handler *handler = tables[i]; handler->operation != OPERATION_NONE;
             handler++)
            if (handler->operation == operation)
                return handler;
    return fail_null("unsupported operation '%s'", operation_names[operation]);
}

static int check_access(const struct connection *connection, const struct handler *handler)
{
    const struct shard *shard = connection->shard;
    const char *name = operation_names[handler->operation];
    if (handler->access == ACCESS_BEFORE_HELLO)
        return connection->has_hello ? fail("hello was already sent on this connection") : 0;
    if (handler->access == ACCESS_WHILE_OPENING)
        return connection == shard->opening_connection
                   ? 0
                   : fail("%s must come between hello and join", name);
    if (connection->is_observer && handler->access == ACCESS_TRAINER)
        return fail("an observer only reads");
    if (connection->is_observer && connection->restore_count != shard->restore_count)
        return fail("the shard has been restored from a checkpoint; open a new handle");
    if (!connection->is_observer &&
        (!connection->trainer || connection->request.rank != (int64_t)connection->trainer->rank))
        return fail("%s must follow join, and have the connection's rank", name);
    return 0;
}

static int check_available(const struct shard *shard)
{
    return shard->unavailable_reason ? fail("%s", shard->unavailable_reason) : 0;
}

enum readiness prepare_request(struct connection *connection)
{
    const struct handler *handler = find_handler(connection->request.operation);
    if (check_available(connection->shard) < 0 || !handler || check_access(connection, handler) < 0)
        return REQUEST_REJECTED;
    connection->handler = handler;
    return handler->prepare ? handler->prepare(connection) : REQUEST_READY;
}

void expire_request(struct connection *connection)
{
    const struct shard *shard = connection->shard;
    struct trainer *trainer = connection->trainer;
    const struct trainer *declarer = find_awaited_declarer(connection);
    if (!trainer && shard->opening_connection && shard->opening_connection != connection)
        set_error("timed out, waiting for another process to finish opening its handle");
    else if (!trainer)
        set_error("timed out, since trainers of an earlier job, or of one with another number of "
                  "ranks, are still connected");
    else if (declarer)
        set_error(
            "timed out, waiting for rank %zu to declare variable '%s' or to reach its barrier",
            declarer->rank, connection->request.name);
    else
        job_report_missing_ranks(shard);
    if (trainer && trainer->checkpoint_round >= 0) {
        trainer->checkpoint_round = -1;
        trainer->has_arrived = false;
    }
}

int execute_request(struct connection *connection)
{
    if (check_available(connection->shard) < 0)
        return -1;
    return connection->handler->execute ? connection->handler->execute(connection) : 0;
}
