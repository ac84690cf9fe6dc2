/* Lists, writes and removes a shard's checkpoint files. */
#include "vars/checkpoint/archive.h"

#include "base/error.h"
#include "base/log.h"
#include "os/workdir.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <utlist.h>

static char *format_path(const struct archive *archive, const char *suffix)
{
    return format_string("%s/%s%s", archive->directory, archive->shard_name, suffix);
}

int archive_lock_directory(struct archive *archive)
{
    if (make_directories(archive->directory) < 0)
        return -1;
    AUTO_FREE char *path = format_path(archive, LOCK_SUFFIX);
    struct stat locked, current;
    if (fstat(archive->lock_fd, &locked) == 0 && stat(path, &current) == 0 &&
        locked.st_dev == current.st_dev && locked.st_ino == current.st_ino)
        return 0;
    AUTO_CLOSE int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return fail("cannot write to %s: %m", archive->directory);
    if (flock(fd, LOCK_EX | LOCK_NB) < 0)
        return fail("another shard named %s stores its checkpoints in %s; give each service a "
                    "separate --checkpoint-dir",
                    archive->shard_name, archive->directory);
    close_fd(&archive->lock_fd);
    archive->lock_fd = take_fd(&fd);
    return 0;
}

int archive_open(struct archive *archive, const char *directory, const char *shard_name,
                 size_t local_shard_count, progress_callback *on_progress)
{
    const char *dot = strrchr(shard_name, '.');
    *archive = (struct archive){
        .directory = directory ? copy_string(directory) : nullptr,
        .shard_name = copy_string(shard_name),
        .service_name = format_string("%.*s", (int)(dot - shard_name), shard_name),
        .local_position = {strtoul(dot + 1, nullptr, 10), local_shard_count},
        .on_progress = on_progress,
        .lock_fd = -1,
        .last_step = -1,
    };
    if (!directory)
        return 0;
    if (archive_lock_directory(archive) < 0)
        return -1;
    AUTO_FREE char *temporary_path = format_path(archive, TEMPORARY_SUFFIX);
    unlink(temporary_path);
    return 0;
}

static bool is_own_file(const struct archive *archive, const struct catalog_entry *entry)
{
    return string_equal(entry->shard_name, archive->shard_name);
}

static bool has_service_name(const struct archive *archive, const struct catalog_entry *entry)
{
    return string_equal(entry->service_name, archive->service_name);
}

/* Stacks that share a directory have different names, and only a common job shows that they form
 * one service. */
static bool is_service_job(const struct archive *archive, const struct catalog *catalog,
                           int64_t job)
{
    const struct catalog_entry *entry;
    DL_FOREACH (catalog->entries, entry)
        if (job != 0 && entry->part.state.job == job && has_service_name(archive, entry))
            return true;
    return false;
}

/* A directory that cannot be read has no files. */
static struct catalog list_all_files(const struct archive *archive)
{
    struct catalog catalog = {archive->on_progress};
    if (archive->directory)
        catalog_read(&catalog, archive->directory);
    return catalog;
}

struct catalog archive_list_own_files(const struct archive *archive)
{
    struct catalog catalog = list_all_files(archive);
    struct catalog_entry *entry, *next;
    DL_FOREACH_SAFE (catalog.entries, entry, next)
        if (!is_own_file(archive, entry))
            catalog_hide_entry(&catalog, entry);
    return catalog;
}

struct catalog archive_list_service_files(const struct archive *archive, int64_t job)
{
    struct catalog catalog = list_all_files(archive);
    struct catalog_entry *entry, *next;
    DL_FOREACH_SAFE (catalog.entries, entry, next)
        if (!has_service_name(archive, entry) && !(job != 0 && entry->part.state.job == job) &&
            !is_service_job(archive, &catalog, entry->part.state.job))
            catalog_hide_entry(&catalog, entry);
    return catalog;
}

static const struct part *find_newest_own_part(const struct archive *archive,
                                               const struct catalog *catalog)
{
    const struct part *newest = nullptr;
    const struct catalog_entry *entry;
    DL_FOREACH (catalog->entries, entry) {
        const struct part *part = &entry->part;
        if (is_own_file(archive, entry) && entry->data_entry && part->shard_index >= 0 &&
            part->shard_index < part->state.shard_count &&
            (!newest || part->state.step > newest->state.step))
            newest = part;
    }
    return newest;
}

static bool spans_stacks(const struct archive *archive, const struct catalog *catalog,
                         const struct state *state)
{
    const struct catalog_entry *entry;
    DL_FOREACH (catalog->entries, entry)
        if (is_same_save(&entry->part.state, state) && !has_service_name(archive, entry))
            return true;
    return false;
}

const struct state *archive_choose_state(const struct archive *archive,
                                         const struct catalog *catalog,
                                         const struct state_list *states,
                                         struct shard_position *position)
{
    const struct state *newest = states->count > 0 ? states->items : nullptr;
    const struct part *own = find_newest_own_part(archive, catalog);
    *position = archive->local_position;
    bool has_same_shard_count = own && own->state.shard_count == (int64_t)position->count;
    /* If a service spans several stacks, a shard can rely only on its own part. */
    bool uses_own_part = !newest || spans_stacks(archive, catalog, newest) ||
                         (own && !has_same_shard_count && own->state.step > newest->step);
    if (own && (uses_own_part || has_same_shard_count))
        *position =
            (struct shard_position){(size_t)own->shard_index, (size_t)own->state.shard_count};
    return !uses_own_part ? newest : own ? &own->state : nullptr;
}

void archive_record_checkpoint(struct archive *archive, const struct state *state)
{
    archive->data_state = (struct state){state->job, state->save, state->shard_count, state->step};
    archive->last_step = state->step;
}

bool archive_has_last_checkpoint(const struct archive *archive, struct shard_position position)
{
    AUTO_CATALOG catalog = archive_list_service_files(archive, archive->data_state.job);
    return restore_check_files(&catalog, &archive->data_state, position) == 0;
}

/* With `states`, only a reference from one of them counts. */
static bool is_referenced(const struct catalog *catalog, const struct state_list *states,
                          const struct catalog_entry *entry)
{
    const struct catalog_entry *other;
    DL_FOREACH (catalog->entries, other)
        if (other != entry && other->data_entry == entry &&
            (!states || find_same_save(states, &other->part.state)))
            return true;
    return false;
}

/*
 * Removes the files of incomplete saves that no shard can still be writing. That is decidable only
 * if all the service's shards belong to this stack, and so write to this directory.
 */
static void remove_abandoned_saves(const struct archive *archive, const struct state *current,
                                   const struct state *origin)
{
    if (current->shard_count != (int64_t)archive->local_position.count)
        return;
    AUTO_CATALOG catalog = archive_list_service_files(archive, 0);
    AUTO_STATE_LIST complete_states = catalog_find_complete_states(&catalog, 0);
    const struct catalog_entry *entry;
    DL_FOREACH (catalog.entries, entry) {
        const struct state *state = &entry->part.state;
        bool is_older =
            state->job == current->job ? state->step < current->step : state->job < current->job;
        if (is_older && state->shard_count == current->shard_count &&
            has_service_name(archive, entry) && !find_same_save(&complete_states, state) &&
            !is_same_save(state, current) && !is_same_save(state, &archive->data_state) &&
            !(origin && is_same_save(state, origin)) &&
            !is_referenced(&catalog, &complete_states, entry))
            unlink(entry->part.path);
    }
}

static int sync_directory(const char *path)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return fd < 0 ? -1 : fsync(fd);
}

/* A second save of one step must not replace the first, which may be the only complete one. */
static char *choose_unused_path(const struct archive *archive, const struct part *part)
{
    const char *suffix = part->same_as ? SAME_SUFFIX : CHECKPOINT_SUFFIX;
    AUTO_FREE char *prefix = format_string("%s/%s.%jd", archive->directory, archive->shard_name,
                                           (intmax_t)part->state.step);
    char *path = format_string("%s%s", prefix, suffix);
    for (int revision = 2; access(path, F_OK) == 0; revision++) {
        free(path);
        path = format_string("%s.r%d%s", prefix, revision, suffix);
    }
    return path;
}

/* Returns 0 or an error number. */
static int try_write_file(const struct archive *archive, const struct snapshot *snapshot)
{
    AUTO_FREE char *temporary_path = format_path(archive, TEMPORARY_SUFFIX);
    AUTO_FREE char *path = choose_unused_path(archive, &snapshot->part);
    AUTO_CLOSE int fd = open(temporary_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (fd >= 0 && checkpoint_write(fd, snapshot) == 0 && fsync(fd) == 0 &&
        rename(temporary_path, path) == 0 && sync_directory(archive->directory) == 0)
        return 0;
    int error_number = errno ? errno : EIO;
    set_error("cannot write %s: %m", path);
    unlink(temporary_path);
    unlink(path);
    return error_number;
}

static int write_file(const struct archive *archive, const struct snapshot *snapshot,
                      const struct state *origin)
{
    int error_number = try_write_file(archive, snapshot);
    if (error_number == ENOSPC || error_number == EDQUOT) {
        remove_abandoned_saves(archive, &snapshot->part.state, origin);
        error_number = try_write_file(archive, snapshot);
    }
    return error_number ? -1 : 0;
}

int archive_save(struct archive *archive, const struct snapshot *snapshot,
                 const struct state *origin, bool *is_modified)
{
    const struct part *part = &snapshot->part;
    AUTO_CATALOG catalog = archive_list_own_files(archive);
    const struct catalog_entry *entry;
    DL_FOREACH (catalog.entries, entry)
        if (is_same_save(&entry->part.state, &part->state) &&
            entry->part.shard_index == part->shard_index)
            return 0;
    if (!*is_modified && part->ready_count == 0 && part->prepared_ranks.count == 0 &&
        catalog_find_data(&catalog, &archive->data_state, part->shard_index)) {
        struct snapshot reference = *snapshot;
        reference.part.same_as = &archive->data_state;
        return write_file(archive, &reference, origin);
    }
    if (write_file(archive, snapshot, origin) < 0)
        return -1;
    archive_record_checkpoint(archive, &part->state);
    *is_modified = false;
    log_info("wrote the checkpoint of step %jd", (intmax_t)part->state.step);
    return 0;
}

void archive_discard_save(struct archive *archive, const struct state *aborted)
{
    AUTO_CATALOG catalog = archive_list_own_files(archive);
    const struct catalog_entry *entry;
    archive->last_step = -1;
    DL_FOREACH (catalog.entries, entry)
        if (is_same_save(&entry->part.state, aborted) && !is_referenced(&catalog, nullptr, entry))
            unlink(entry->part.path);
        else if (entry->part.state.step <= aborted->step)
            archive->last_step = MAX(archive->last_step, entry->part.state.step);
}

void archive_prune(const struct archive *archive, int64_t step)
{
    if (step <= 0)
        return;
    AUTO_CATALOG catalog = list_all_files(archive);
    const struct catalog_entry *entry;
    DL_FOREACH (catalog.entries, entry)
        if (has_service_name(archive, entry) && entry->part.state.step < step) {
            unlink(entry->part.path);
            if (archive->on_progress)
                archive->on_progress();
        }
}
