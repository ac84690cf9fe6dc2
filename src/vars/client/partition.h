/* Partitions a table's ids among the shards, each by its id modulo the shard count. */
#pragma once

#include "vars/client/queue.h"

/*
 * Submits a request whose first payload is ids. Unless it names a shard, each shard gets its own
 * rows. Prefetched rows are returned in the order of the ids.
 */
int submit_partitioned_request(rpcstack_vars *vars, struct submission *submission);
