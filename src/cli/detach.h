/* --detach. */
#pragma once

enum { DETACHED = -2 };

/*
 * Returns DETACHED in a new process that holds none of the caller's descriptors. In the original
 * process it returns as a command does, once the new one has announced its stack or failed.
 */
int detach_stack(const char *log_file);
