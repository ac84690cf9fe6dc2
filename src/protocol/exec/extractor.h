/* Creates the entries of an untrusted archive within one directory. It follows no symbolic link. */
#pragma once

#include "base/strings.h"
#include "protocol/exec/archive.h"

enum extraction_policy {
    /* Modes, times and links are copied exactly. No file is replaced, and any error is fatal. */
    EXTRACT_INPUTS,
    /*
     * The umask applies. A file replaces an earlier one only once it is complete. A link must not
     * lead out of the directory. An entry that fails is logged and skipped.
     */
    EXTRACT_RESULTS,
};

struct extractor {
    /* The caller sets these three, and zeroes the rest. */
    enum extraction_policy policy;
    const char *directory;
    const struct strings *destinations; /* for each root: a relative path without ".." */

    size_t error_count; /* of the entries that were skipped */
    size_t root_count;  /* that have been started */
    size_t depth;
    struct target {
        char *path; /* relative to `directory` */
        struct record_header header;
        int fd; /* -1 after an error, while the entry's records are discarded */
    } targets[ARCHIVE_DEPTH_MAX + 1];
    int root_parent;         /* open while depth > 0 */
    char temporary_name[32]; /* of the current file or link, with EXTRACT_RESULTS */
};

int extractor_write_chunk(struct extractor *extractor, const char *chunk, size_t size);
bool extractor_is_complete(const struct extractor *extractor);
/* Removes an incomplete file. */
void extractor_close(struct extractor *extractor);

/* Returns a copy without empty and "." components, or nullptr if a component is "..". */
char *normalize_destination(const char *path);
