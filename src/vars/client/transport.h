/*
 * Transfers a shard's calls over its socket, without blocking. These functions are for the driving
 * thread. They need the handle's lock, and release it during I/O.
 */
#pragma once

#include "vars/client/handle.h"

/* Whether the shard has an unsent call whose prerequisite has ended. */
bool transport_has_output(const struct shard_link *shard);
void transport_write_calls(struct shard_link *shard);
void transport_read_replies(struct shard_link *shard);
void transport_check_deadlines(struct shard_link *shard);

/* Fails every current and future call, with the first reason that was given. */
void transport_fail_calls(struct shard_link *shard, const char *reason);
/* Any thread may call this. Every shard's calls fail when the driving thread next polls. */
void transport_shut_down(rpcstack_vars *vars, const char *reason);

void call_free(struct call *call);
