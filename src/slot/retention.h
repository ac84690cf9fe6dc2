/* For --keep: retains session directories, up to a count and a total size. */
#pragma once

#include "os/workdir.h"

/* Uses the final name at once, since core files and perf data record the paths of libraries. */
int retention_create_directory(const char *parent, const char *id, struct workdir *directory);
/* Writes the report, unlocks the directory, and removes the oldest ones that exceed the limits. */
void retention_close_directory(const char *parent, struct workdir *directory, const char *report);
