/* Places a reply's payload, and wakes waiting requests. */
#include "vars/server/connection.h"

#include <utlist.h>

char *connection_get_shared_range(const struct connection *connection,
                                  struct optional_integer offset, uint64_t size)
{
    uint64_t start = (uint64_t)offset.value;
    bool is_valid = offset.is_set && start <= SHARED_MEMORY_SIZE &&
                    size <= SHARED_MEMORY_SIZE - start && start % sizeof(double) == 0;
    return connection->shared_memory && is_valid ? connection->shared_memory + start : nullptr;
}

void connection_set_reply_payload(struct connection *connection, struct block *block, size_t size)
{
    connection->reply_payload_size = size;
    char *shared = connection_get_shared_range(connection, connection->request.reply_offset, size);
    if (shared)
        shared_memory_copy(shared, block->data, size);
    else
        connection->reply_payload = block_retain(block);
}

char *connection_allocate_reply_payload(struct connection *connection, struct budget *budget,
                                        size_t size)
{
    connection->reply_payload_size = size;
    char *shared = connection_get_shared_range(connection, connection->request.reply_offset, size);
    if (shared || block_reuse(budget, &connection->reply_payload_cache, size) < 0)
        return shared;
    connection->reply_payload = block_retain(connection->reply_payload_cache);
    return connection->reply_payload->data;
}

void connections_wake(struct connection *connections)
{
    struct connection *connection;
    DL_FOREACH (connections, connection)
        if (connection->stage == STAGE_WAIT && ev_is_active(&connection->timer))
            ev_feed_event(event_loop, &connection->timer, EV_TIMER);
}
