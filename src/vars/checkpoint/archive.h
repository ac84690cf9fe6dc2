/* One shard's files in a checkpoint directory. */
#pragma once

#include "vars/checkpoint/restore.h"
#include "vars/checkpoint/writer.h"

struct archive {
    char *directory; /* nullptr if there are no checkpoints */
    char *shard_name, *service_name;
    struct shard_position
        local_position; /* in its own stack, of which a service may span several */
    progress_callback *on_progress;
    int lock_fd;
    int64_t last_step; /* of the checkpoint that was last written or read, or -1 */
    /* That checkpoint, without commit counts. Its shard count is 0 if there is none. */
    struct state data_state;
};

/* `shard_name` is SERVICE.INDEX. With a `directory`, this creates and locks it. */
int archive_open(struct archive *archive, const char *directory, const char *shard_name,
                 size_t local_shard_count, progress_callback *on_progress);
/* Call it before each save, since the directory may have been removed or moved. */
int archive_lock_directory(struct archive *archive);

/* Lists the shard's own files. */
struct catalog archive_list_own_files(const struct archive *archive);
/* Lists the files of all the service's shards, and those of `job` unless that is 0. */
struct catalog archive_list_service_files(const struct archive *archive, int64_t job);

/*
 * Chooses the state that the first job will probably request, or nullptr, and the shard's position
 * in it. The state is borrowed from `catalog` or `states`.
 */
const struct state *archive_choose_state(const struct archive *archive,
                                         const struct catalog *catalog,
                                         const struct state_list *states,
                                         struct shard_position *position);
void archive_record_checkpoint(struct archive *archive, const struct state *state);
/* Whether the files of the checkpoint that was last written or read still exist. */
bool archive_has_last_checkpoint(const struct archive *archive, struct shard_position position);

/*
 * Writes the snapshot durably and atomically, unless its file exists. Unless *is_modified, it may
 * refer to the last checkpoint; writing the variables clears that flag. `origin` may be nullptr, or
 * is a save that other shards may be completing.
 */
int archive_save(struct archive *archive, const struct snapshot *snapshot,
                 const struct state *origin, bool *is_modified);
/* Removes the shard's file of a save that another shard has aborted. */
void archive_discard_save(struct archive *archive, const struct state *aborted);
/* Removes the service's checkpoints before `step`. */
void archive_prune(const struct archive *archive, int64_t step);
