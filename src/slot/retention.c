/* Creates, marks and prunes retained session directories. */
#include "slot/retention.h"

#include "base/error.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>

#define DIRECTORY_PREFIX "session-"
#define REPORT_NAME "rpcstack-report.txt" /* a directory without it is never pruned */
constexpr uint64_t BYTES_MAX = (uint64_t)2 << 30;
enum { DIRECTORIES_MAX = 100 };

struct retained_directory {
    char *path;
    struct timespec end_time;
};

static void write_report(const struct workdir *directory, const char *text)
{
    unlinkat(directory->lock, REPORT_NAME, 0);
    AUTO_CLOSE int file =
        openat(directory->lock, REPORT_NAME, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    dprintf(file, "%s\n", text);
}

int retention_create_directory(const char *parent, const char *id, struct workdir *directory)
{
    AUTO_FREE char *absolute = make_directories(parent) < 0 ? nullptr : realpath(parent, nullptr);
    AUTO_FREE char *path =
        absolute ? format_string("%s/" DIRECTORY_PREFIX "%s", absolute, id) : nullptr;
    if (!path || mkdir(path, 0700) < 0 || workdir_claim(path, directory) < 0)
        return fail("keep: cannot create a directory in %s: %m", parent);
    write_report(directory, "The session has not ended, or its server was killed.");
    return 0;
}

static uint64_t total_size;

static int add_size(const char *, const struct stat *status, int kind, struct FTW *)
{
    total_size += kind == FTW_NS ? 0 : (uint64_t)status->st_blocks * 512;
    return 0;
}

static int compare_newest_first(const void *left, const void *right)
{
    const struct timespec *a = &((const struct retained_directory *)left)->end_time,
                          *b = &((const struct retained_directory *)right)->end_time;
    return a->tv_sec != b->tv_sec ? (a->tv_sec < b->tv_sec ? 1 : -1)
                                  : (a->tv_nsec < b->tv_nsec) - (a->tv_nsec > b->tv_nsec);
}

static struct retained_directory *list_directories(const char *parent, size_t *count)
{
    struct retained_directory *entries = nullptr;
    DIR *directory = opendir(parent);
    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        AUTO_FREE char *report = format_string("%s/%s/" REPORT_NAME, parent, entry->d_name);
        struct stat status;
        if (!skip_prefix(entry->d_name, DIRECTORY_PREFIX) || stat(report, &status) < 0)
            continue;
        entries = check_allocation(realloc(entries, (*count + 1) * sizeof *entries));
        entries[(*count)++] = (struct retained_directory){
            format_string("%s/%s", parent, entry->d_name), status.st_mtim};
    }
    if (directory)
        closedir(directory);
    if (entries)
        qsort(entries, *count, sizeof *entries, compare_newest_first);
    return entries;
}

/* The directory of a running session is locked, and so is not removed. */
static void prune_directories(const char *parent)
{
    size_t count = 0;
    AUTO_FREE struct retained_directory *entries = list_directories(parent, &count);
    total_size = 0;
    for (size_t i = 0; i < count; i++) {
        AUTO_FREE char *path = entries[i].path;
        struct workdir directory;
        nftw(path, add_size, 16, FTW_PHYS | FTW_MOUNT);
        if (i > 0 && (i >= DIRECTORIES_MAX || total_size > BYTES_MAX) &&
            workdir_claim(path, &directory) == 0)
            workdir_remove(&directory);
    }
}

void retention_close_directory(const char *parent, struct workdir *directory, const char *report)
{
    write_report(directory, report);
    prune_directories(parent);
    workdir_release(directory);
}
