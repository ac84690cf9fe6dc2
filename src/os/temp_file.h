/* An output file that appears under its name only when it is complete. */
#pragma once

#include "base/util.h"

/*
 * Opens a file that has no name, so it disappears however the process ends. On a file system that
 * cannot do that, such as NFS, it has a temporary name that is removed on HUP, INT, QUIT and TERM.
 * A process may have one at a time. These functions set errno on failure.
 */
int temp_file_open(const char *final_path);
/* Synchronizes the file, and atomically creates or replaces `final_path` with it. */
int temp_file_commit(int file, const char *final_path);
/* For a file that was not committed. The caller closes the descriptor in either case. */
void temp_file_discard();
