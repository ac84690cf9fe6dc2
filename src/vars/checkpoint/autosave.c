/* Locates, creates and prunes the autosave directories. */
#include "vars/checkpoint/autosave.h"

#include "base/error.h"
#include "os/state_directory.h"
#include "os/workdir.h"
#include "vars/checkpoint/catalog.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <utlist.h>

enum { RETAINED_DIRECTORY_COUNT = 3 };
#define DIRECTORY_PREFIX "run-"

static int create_directory(const char *path)
{
    return (mkdir(path, 0700) == 0 || errno == EEXIST) && access(path, W_OK) == 0
               ? 0
               : fail("cannot create %s: %m", path);
}

static char *create_in_state_directory(const char *name)
{
    AUTO_FREE char *state_directory = get_state_directory();
    if (!state_directory)
        return nullptr;
    AUTO_FREE char *parent = format_string("%s/vars", state_directory);
    AUTO_FREE char *path = format_string("%s/%s", parent, name);
    return make_directories(parent) < 0 || create_directory(path) < 0 ? nullptr : copy_string(path);
}

/* Other users can create files here, so the parent must be verified to be this user's. */
static char *create_in_temporary_directory(const char *name)
{
    AUTO_FREE char *parent = format_string("%s/rpcstack-vars-%u", get_temp_directory(), geteuid());
    AUTO_FREE char *path = format_string("%s/%s", parent, name);
    struct stat status;
    if (create_directory(parent) < 0)
        return nullptr;
    if (lstat(parent, &status) < 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid())
        return fail_null("%s is not a directory of user %u", parent, geteuid());
    return create_directory(path) < 0 ? nullptr : copy_string(path);
}

char *autosave_create_directory(int64_t run_id)
{
    AUTO_FREE char *name = format_string(DIRECTORY_PREFIX "%08" PRIx32, (uint32_t)run_id);
    char *path = create_in_state_directory(name);
    if (path)
        return path;
    AUTO_FREE char *first_error = copy_string(get_error_message());
    path = create_in_temporary_directory(name);
    return path ? path : fail_null("%s; %s", first_error, get_error_message());
}

static void remove_directory(const char *directory)
{
    DIR *listing = opendir(directory);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (ends_with(entry->d_name, CHECKPOINT_SUFFIX) || ends_with(entry->d_name, SAME_SUFFIX) ||
            ends_with(entry->d_name, TEMPORARY_SUFFIX))
            unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
    rmdir(directory);
}

static double convert_to_seconds(struct timespec time)
{
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/*
 * The modification time of the newest checkpoint file, or 0 if `directory` must not be pruned. The
 * directory's own time would advance while another shard is removing its files.
 */
static double get_prunable_save_time(const char *directory)
{
    DIR *listing = opendir(directory);
    if (!listing)
        return 0;
    bool has_lock_file = false; /* only a shard with a --checkpoint-dir creates one, and it stays */
    double save_time = 0;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        struct stat status;
        has_lock_file |= ends_with(entry->d_name, LOCK_SUFFIX);
        if ((ends_with(entry->d_name, CHECKPOINT_SUFFIX) ||
             ends_with(entry->d_name, TEMPORARY_SUFFIX)) &&
            fstatat(dirfd(listing), entry->d_name, &status, 0) == 0)
            save_time = MAX(save_time, convert_to_seconds(status.st_mtim));
    }
    closedir(listing);
    return has_lock_file ? 0 : save_time;
}

struct saved_run {
    char *path;
    double modification_time;
};

static int compare_newest_first(const void *left, const void *right)
{
    const struct saved_run *a = left, *b = right;
    return (a->modification_time < b->modification_time) -
           (a->modification_time > b->modification_time);
}

static void prune_other_directories(const char *directory, struct timespec start_time)
{
    AUTO_FREE char *parent = get_dirname(directory);
    DIR *listing = opendir(parent);
    if (!listing)
        return;
    AUTO_FREE struct saved_run *runs = NEW(struct saved_run);
    size_t run_count = 0;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        AUTO_FREE char *path = format_string("%s/%s", parent, entry->d_name);
        struct stat status;
        if (!skip_prefix(entry->d_name, DIRECTORY_PREFIX) || string_equal(path, directory) ||
            lstat(path, &status) < 0 || !S_ISDIR(status.st_mode))
            continue;
        double save_time = get_prunable_save_time(path);
        if (save_time == 0)
            continue;
        runs = check_allocation(reallocarray(runs, run_count + 1, sizeof *runs));
        runs[run_count++] = (struct saved_run){copy_string(path), save_time};
    }
    closedir(listing);
    qsort(runs, run_count, sizeof *runs, compare_newest_first);
    for (size_t i = 0; i < run_count; i++) {
        if (i + 1 >= RETAINED_DIRECTORY_COUNT &&
            runs[i].modification_time < convert_to_seconds(start_time))
            remove_directory(runs[i].path);
        free(runs[i].path);
    }
}

void autosave_finish(const char *directory, int64_t job, size_t local_shard_count,
                     size_t shard_count, struct timespec start_time)
{
    AUTO_CATALOG catalog = {};
    catalog_read(&catalog, directory);
    size_t finished_count = 0;
    bool has_variables = false;
    const struct catalog_entry *entry;
    DL_FOREACH (catalog.entries, entry) {
        finished_count += entry->part.state.job == job;
        has_variables |= entry->has_variables || !entry->data_entry;
    }
    if (has_variables && finished_count >= MIN(local_shard_count, shard_count))
        prune_other_directories(directory, start_time);
    else if (!has_variables && finished_count == shard_count)
        remove_directory(directory);
}
