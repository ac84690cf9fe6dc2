/*
 * Decides which thread performs a handle's I/O. One thread drives at a time: a caller that waits,
 * since a handoff would cost more than a small call, or else the library's own thread, so that
 * large transfers continue while the caller computes.
 */
#pragma once

#include "vars/client/handle.h"

int driver_start(rpcstack_vars *vars);
void driver_stop(rpcstack_vars *vars);

/* These need the handle's lock, and may release it temporarily. */

/* Call it after queuing calls. It sends small ones itself, and wakes the thread for the others. */
void driver_notify(rpcstack_vars *vars);
/*
 * Writes the shard's unsent call, whose `defers_copy` is set, until it is complete or the shard
 * stalls. No thread may be driving. Returns whether a part remains, in shard->unwritten.
 */
bool driver_write_until_stalled(struct shard_link *shard);
/* Returns when no call is outstanding, or at the deadline. */
void driver_wait(rpcstack_vars *vars, double deadline);
