/* The user's private directory on the board, which caches agents and runtimes between logins. */
#pragma once

#include "board/link/agent_config.h"

/* Marks this agent as in use, and removes older agents and the files of interrupted copies. */
void store_open();
const char *store_get_directory();

/* Returns a bundle's directory as a new string and marks it as in use, or nullptr if it is absent.
 */
char *store_find_bundle(const struct bundle *bundle);

/* Copy a bundle one file at a time. It appears atomically, and replaces bundles not in use. */
int store_begin_file(const struct bundle *bundle, size_t file_index);
int store_write_file(const char *data, size_t size);
int store_end_file(const struct bundle *bundle, size_t file_index);
