/* The server side of a connection. */
#pragma once

#include "vars/server/shard.h"

/* Takes ownership of the socket. */
void shard_serve_connection(struct shard *shard, int fd);
