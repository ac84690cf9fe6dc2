/* An entry in use has a shared lock, so an entry that can be locked exclusively may be removed. */
#include "board/agent/store.h"

#include "base/error.h"
#include "os/process.h"
#include "os/workdir.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>

enum { ABANDONED_SECONDS = 600 };

static struct {
    char *directory;
    struct workdir temporary;
    int file_fd;
} store = {.file_fd = -1};

const char *store_get_directory()
{
    return store.directory;
}

/* The descriptor stays open until this process exits. */
static bool mark_in_use(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd >= 0 && flock(fd, LOCK_SH) == 0 && access(path, F_OK) == 0;
}

static void remove_if_unused(const char *path)
{
    struct workdir directory;
    AUTO_CLOSE int fd = -1;
    if (workdir_claim(path, &directory) == 0) {
        /* Rename first, so that no other agent finds a partly removed bundle. */
        AUTO_FREE char *renamed_path =
            format_string("%s/part-%s", store.directory, get_basename(path));
        if (rename(path, renamed_path) == 0) {
            free(directory.path);
            directory.path = copy_string(renamed_path);
        }
        workdir_remove(&directory);
    } else if ((fd = open(path, O_RDONLY | O_CLOEXEC)) >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0) {
        unlink(path);
    }
}

static void remove_entries_older_than(const char *prefix, time_t seconds)
{
    DIR *directory = opendir(store.directory);
    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        AUTO_FREE char *path = format_string("%s/%s", store.directory, entry->d_name);
        struct stat status;
        if (skip_prefix(entry->d_name, prefix) && stat(path, &status) == 0 &&
            labs((long)(time(nullptr) - status.st_mtime)) >= seconds)
            remove_if_unused(path);
    }
    if (directory)
        closedir(directory);
}

void store_open()
{
    const char *name = get_basename(executable_path), *digest = strrchr(name, '-');
    store.directory = get_dirname(executable_path);
    /* Boards of several kinds may share a home directory. */
    AUTO_FREE char *kind =
        check_allocation(strndup(name, digest ? (size_t)(digest - name) : strlen(name)));
    if (mark_in_use(executable_path))
        remove_entries_older_than(kind, 0);
    remove_entries_older_than("part-", ABANDONED_SECONDS);
    workdir_sweep(store.directory);
}

static char *get_bundle_path(const struct bundle *bundle)
{
    return format_string("%s/runtime-%s", store.directory, bundle->digest.text);
}

char *store_find_bundle(const struct bundle *bundle)
{
    AUTO_FREE char *path = get_bundle_path(bundle);
    return mark_in_use(path) ? copy_string(path) : nullptr;
}

static int fail_copy()
{
    return fail("cannot copy the runtime to %s: %m", store.directory);
}

int store_begin_file(const struct bundle *bundle, size_t file_index)
{
    if (file_index == 0) {
        remove_entries_older_than("runtime-", 0);
        if (workdir_create(store.directory, &store.temporary) < 0)
            return -1;
    }
    store.file_fd = openat(store.temporary.lock, bundle->files[file_index].name,
                           O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    return store.file_fd < 0 ? fail_copy() : 0;
}

int store_write_file(const char *data, size_t size)
{
    /* One sync of a large file could block on an SD card for longer than the link's timeout. */
    static size_t unsynced_size;
    bool syncs = (unsynced_size += size) > MIB(4);
    if (syncs)
        unsynced_size = 0;
    return write_all(store.file_fd, data, size) < 0 || (syncs && fdatasync(store.file_fd) < 0)
               ? fail_copy()
               : 0;
}

int store_end_file(const struct bundle *bundle, size_t file_index)
{
    AUTO_CLOSE int written_fd = take_fd(&store.file_fd);
    AUTO_FREE char *file_path =
        format_string("%s/%s", store.temporary.path, bundle->files[file_index].name);
    struct digest digest;
    if (fsync(written_fd) < 0 || digest_compute_file(file_path, &digest, &(uint64_t){0}) < 0)
        return fail_copy();
    if (!string_equal(digest.text, bundle->files[file_index].digest.text))
        return fail("%s changed, or was corrupted, while it was being copied",
                    get_basename(file_path));
    if (file_index + 1 < bundle->file_count)
        return 0;
    AUTO_FREE char *path = get_bundle_path(bundle);
    fsync(store.temporary.lock);
    if (rename(store.temporary.path, path) == 0) {
        flock(store.temporary.lock, LOCK_SH);
        free(store.temporary.path);
        return 0;
    }
    workdir_remove(&store.temporary);
    return access(path, F_OK) == 0 ? 0 : fail_copy(); /* another slot may have stored it first */
}
