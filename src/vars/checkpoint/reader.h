/*
 * Streams the variables of a checkpoint file of any format. If the file is behind the state that it
 * is read for, its pending changes are replayed on the variables as they are read.
 */
#pragma once

#include "vars/checkpoint/catalog.h"
#include "vars/store/store.h"

struct checkpoint_reader {
    struct variable
        *variable;      /* the current one; checkpoint_reader_read_chunk() has its contents */
    uint64_t row_count; /* of the current table */
    size_t shard_index, shard_count;
    bool is_behind;

    /* The rest is private. */
    const char *path;
    int fd;
    struct file_reader file;
    bool reads_contents;
    struct budget budget;
    struct store store;                 /* has only the current variable */
    size_t trainer_count;               /* of the step that is replayed */
    struct replay_queue *replay_queues; /* a hash table by variable name */
    json_t *next_map;                   /* a variable's record that has been read ahead */
    bool is_replayed;                   /* the variable holds the contents that a replay changed */
    uint64_t unread_size;               /* of the variable's contents in the file */
    size_t memory_offset;               /* in the variable's contents in memory */
    char *buffer;
};

/*
 * Without `reads_contents`, the reader skips the contents and the checksum. It must be closed even
 * after a failure. Every error message names the file.
 */
int checkpoint_reader_open(struct checkpoint_reader *reader, const struct catalog_entry *entry,
                           const struct state *state, bool reads_contents,
                           progress_callback *on_progress);
void checkpoint_reader_close(struct checkpoint_reader *reader);
#define AUTO_CHECKPOINT_READER                                                                     \
    __attribute__((cleanup(checkpoint_reader_close))) struct checkpoint_reader

/* Advances to the next variable and returns 1, or verifies the checksum and returns 0. */
int checkpoint_reader_advance(struct checkpoint_reader *reader);
/*
 * Returns the size of the next chunk, which the caller may modify, or 0 at the variable's end. A
 * table comes as whole rows in their memory layout, and a dense variable as its value and then its
 * optimizer state.
 */
ssize_t checkpoint_reader_read_chunk(struct checkpoint_reader *reader, char **chunk);
