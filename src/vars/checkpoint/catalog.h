/* The checkpoint files in a directory, which are named SERVICE.SHARD.STEP[.rN].SUFFIX. */
#pragma once

#include "vars/checkpoint/file.h"

#define CHECKPOINT_SUFFIX ".checkpoint"
#define SAME_SUFFIX ".same" /* only a header, which refers to an earlier file's variables */
#define TEMPORARY_SUFFIX ".draft"
#define LOCK_SUFFIX ".lock"

struct catalog_entry {
    struct part part;                /* with the file's path */
    char *shard_name, *service_name; /* of the writer */
    /* The file with the variables: this one, an earlier one, or nullptr if this one is unusable. */
    const struct catalog_entry *data_entry;
    bool has_variables;
    int fd; /* -1 unless the catalog keeps its files open */
    struct catalog_entry *prev, *next;
};

/* Initialize the first two members, and leave the rest zero. */
struct catalog {
    progress_callback *on_progress; /* may be nullptr */
    bool keeps_files_open;          /* so that they stay readable if a running job prunes them */
    struct catalog_entry *entries;
    struct catalog_entry *hidden_entries; /* which can still be a data_entry */
};

int catalog_read(struct catalog *catalog, const char *directory);
void catalog_clear(struct catalog *catalog);
#define AUTO_CATALOG __attribute__((cleanup(catalog_clear))) struct catalog
void catalog_hide_entry(struct catalog *catalog, struct catalog_entry *entry);

/* A new array of parts that borrow from the entries, with capacity for `extra_count` more. */
struct part_list catalog_list_parts(const struct catalog *catalog, size_t extra_count);
/* As find_complete_states(). */
struct state_list catalog_find_complete_states(const struct catalog *catalog,
                                               int preferred_shard_count);
/* The file with the variables of one shard of a state, or nullptr. */
const struct catalog_entry *catalog_find_data(const struct catalog *catalog,
                                              const struct state *state, int64_t shard_index);
/* Returns a new descriptor. */
int catalog_open_entry(const struct catalog_entry *entry);

/*
 * Fails if a file that is no older than `state` is damaged, since that may be why a newer state is
 * incomplete. `state` may be nullptr. With a `shard_name`, only that shard's files are checked.
 */
int catalog_check_newer_files(const struct catalog *catalog, const struct state *state,
                              const char *shard_name);
