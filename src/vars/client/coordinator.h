/* Brings all shards to one state: when a handle opens, and at a checkpoint. */
#pragma once

#include "vars/client/handle.h"
#include "vars/client/identity.h"

/* Joins the job that all shards have, or else begins one. */
int join_or_begin_job(rpcstack_vars *vars, const struct identity *identity);
