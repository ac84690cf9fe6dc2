/*
 * Reads TVM's flat tar archives, with or without gzip. Running tar takes longer than linking, and
 * loading libarchive longer than starting the stack.
 */
#pragma once

#include "runtime/loader/objects.h"

struct archive {
    struct archive_member *members;
    size_t count;
};

/* Reads the regular members of a .tar. Any other file becomes an archive of one member. */
int archive_read(const char *path, struct archive *archive);
void archive_clear(struct archive *archive);

#define AUTO_ARCHIVE __attribute__((cleanup(archive_clear))) struct archive
