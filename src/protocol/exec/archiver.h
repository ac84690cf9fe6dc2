/*
 * Reads files and directories as an archive. A root that is a symbolic link is followed, and any
 * other is stored as a link. Sockets, FIFOs and devices within directories are omitted.
 */
#pragma once

#include "base/strings.h"
#include "protocol/exec/archive.h"

#include <dirent.h>

struct archiver {
    /* The caller sets these two, and zeroes the rest. */
    const struct strings *paths;
    bool records_errors; /* an unreadable entry becomes a RECORD_ERROR, and is not fatal */

    size_t root_count; /* that have been started */
    size_t depth;
    struct source {
        char *path;
        DIR *directory; /* nullptr for a file */
        int fd;
    } sources[ARCHIVE_DEPTH_MAX + 1];
    char *cursor, *end; /* the free part of the current chunk */
};

/* Returns the size of the next chunk, which is 0 after the last, or -1. */
ssize_t archiver_read_chunk(struct archiver *archiver, char chunk[static EXEC_CHUNK_SIZE]);
void archiver_close(struct archiver *archiver);
