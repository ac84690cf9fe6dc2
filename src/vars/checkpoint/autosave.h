/* The directories in which a service without --checkpoint-dir saves its variables when it stops. */
#pragma once

#include "base/util.h"

#include <time.h>

/*
 * Creates the directory of one training run, and returns its path as a new string. Every shard of
 * the run passes the same `run_id`, and so gets the same directory.
 */
char *autosave_create_directory(int64_t run_id);

/*
 * Call it after a shard has written its files of `job`. Once all local shards have, it removes the
 * other directories except the newest two. It retains those modified after `start_time`, which
 * belong to concurrent services, and those ever used as a --checkpoint-dir. If no shard had a
 * variable, it removes `directory` instead.
 */
void autosave_finish(const char *directory, int64_t job, size_t local_shard_count,
                     size_t shard_count, struct timespec start_time);
