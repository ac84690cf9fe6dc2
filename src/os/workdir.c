/* Creates, removes and sweeps the directories of sessions. */
#include "os/workdir.h"

#include "base/error.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define PREFIX "rpcstack-session-"
#define TEMPLATE PREFIX "XXXXXX"

enum { DIRECTORY_FLAGS = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC };
/* Each level takes a descriptor, so deeper entries are moved to the root for another pass. */
enum { DEPTH_MAX = 16 };

const char *get_temp_directory()
{
    const char *directory = getenv("TMPDIR");
    return directory && *directory ? directory : "/tmp";
}

char *get_descriptor_path(int fd)
{
    return format_string("/proc/self/fd/%d", fd);
}

int make_directories(const char *path)
{
    AUTO_FREE char *partial = format_string("%s/", path);
    for (char *slash = partial; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(partial, 0777) < 0 && errno != EEXIST)
            return fail("cannot create %s: %m", partial);
        *slash = '/';
    }
    return 0;
}

/* One pass over a work directory. No link is followed, and no mount is entered. */
struct removal {
    int root;
    unsigned moved_count;
};

static bool remove_entry(int parent, const char *name)
{
    return unlinkat(parent, name, 0) == 0 ||
           (errno == EISDIR && unlinkat(parent, name, AT_REMOVEDIR) == 0) || errno == ENOENT;
}

/* Undoes what uploaded code can do to protect a file: modes and, as root, mounts and attributes. */
static void remove_protection(int parent, const char *name)
{
    AUTO_FREE char *path = format_string("/proc/self/fd/%d/%s", parent, name);
    while (!string_equal(name, ".") && umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW) == 0)
        continue;
    struct stat status;
    if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) < 0 ||
        !(S_ISDIR(status.st_mode) || S_ISREG(status.st_mode)))
        return;
    if (S_ISDIR(status.st_mode))
        fchmodat(parent, name, 0700, 0);
    AUTO_CLOSE int fd = openat(parent, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    int flags = 0;
    /* The C libraries disagree on the type of this request. */
    if (syscall(SYS_ioctl, fd, FS_IOC_GETFLAGS, &flags) == 0 &&
        flags & (FS_IMMUTABLE_FL | FS_APPEND_FL))
        ioctl(fd, FS_IOC_SETFLAGS, &(int){flags & ~(FS_IMMUTABLE_FL | FS_APPEND_FL)});
}

static void empty_directory(struct removal *removal, int parent, const char *name, int depth);

static void remove_tree(struct removal *removal, int parent, const char *name, int depth)
{
    if (remove_entry(parent, name))
        return;
    remove_protection(parent, name);
    if (remove_entry(parent, name) || errno == EBUSY)
        return;
    if (depth < DEPTH_MAX) {
        empty_directory(removal, parent, name, depth + 1);
        remove_entry(parent, name);
        return;
    }
    char new_name[17];
    generate_random_hex(new_name, sizeof new_name);
    removal->moved_count += renameat(parent, name, removal->root, new_name) == 0;
}

static void empty_directory(struct removal *removal, int parent, const char *name, int depth)
{
    DIR *directory = fdopendir(openat(parent, name, DIRECTORY_FLAGS));
    if (!directory)
        return;
    for (const struct dirent *item; (item = readdir(directory));)
        if (!string_equal(item->d_name, ".") && !string_equal(item->d_name, ".."))
            remove_tree(removal, dirfd(directory), item->d_name, depth);
    closedir(directory);
}

/* Uses the descriptor, since the directory may have been renamed. */
static void remove_directory(int fd)
{
    struct removal removal = {fd};
    fchmod(fd, 0700);
    remove_protection(fd, ".");
    do {
        removal.moved_count = 0;
        empty_directory(&removal, fd, ".", 0);
    } while (removal.moved_count > 0);
    AUTO_FREE char *link = get_descriptor_path(fd);
    AUTO_FREE char *path = realpath(link, nullptr);
    if (path)
        rmdir(path);
}

/* Fails if the directory is locked, missing, or another user's. */
static int lock_directory(int parent, const char *name)
{
    struct stat status;
    AUTO_CLOSE int fd = openat(parent, name, DIRECTORY_FLAGS);
    if (fd < 0 && errno == EACCES && fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
        fchmodat(parent, name, 0700, 0) == 0)
        fd = openat(parent, name, DIRECTORY_FLAGS);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) < 0 || fstatat(parent, name, &status, 0) < 0)
        return -1;
    return status.st_uid == geteuid() ? take_fd(&fd) : -1;
}

int workdir_create(const char *parent, struct workdir *workdir)
{
    parent = parent ? parent : get_temp_directory();
    AUTO_FREE char *absolute = realpath(parent, nullptr);
    if (!absolute && make_directories(parent) == 0)
        absolute = realpath(parent, nullptr);
    /* Another stack's sweep may remove a directory between mkdtemp() and flock(). */
    for (int attempt = 0; absolute && attempt < 8; attempt++) {
        char *path = format_string("%s/" TEMPLATE, absolute);
        bool is_created = mkdtemp(path);
        int lock = is_created ? lock_directory(AT_FDCWD, path) : -1, error = errno;
        if (lock >= 0) {
            *workdir = (struct workdir){path, lock};
            return 0;
        }
        if (is_created)
            rmdir(path);
        free(path);
        errno = error;
    }
    return fail("cannot create a work directory in %s: %m", parent);
}

int workdir_claim(const char *path, struct workdir *workdir)
{
    int lock = lock_directory(AT_FDCWD, path);
    if (lock >= 0)
        *workdir = (struct workdir){copy_string(path), lock};
    return lock < 0 ? -1 : 0;
}

bool workdir_is_pristine(const struct workdir *workdir)
{
    struct stat locked, named;
    if (fstat(workdir->lock, &locked) < 0 || lstat(workdir->path, &named) < 0 ||
        named.st_dev != locked.st_dev || named.st_ino != locked.st_ino ||
        (named.st_mode & 0777) != 0700)
        return false;
    DIR *directory = opendir(workdir->path);
    if (!directory)
        return false;
    int entry_count = 0;
    while (entry_count <= 2 && readdir(directory))
        entry_count++;
    closedir(directory);
    return entry_count == 2; /* "." and ".." */
}

void workdir_release(struct workdir *workdir)
{
    close(workdir->lock);
    free(workdir->path);
    workdir->path = nullptr;
}

void workdir_remove(struct workdir *workdir)
{
    if (!workdir->path)
        return;
    remove_directory(workdir->lock);
    /* Another file may have been created at the same path. */
    if (!remove_entry(AT_FDCWD, workdir->path)) {
        AUTO_CLOSE int replacement = lock_directory(AT_FDCWD, workdir->path);
        if (replacement >= 0)
            remove_directory(replacement);
    }
    workdir_release(workdir);
}

void workdir_sweep(const char *parent)
{
    DIR *directory = opendir(parent ? parent : get_temp_directory());
    if (!directory)
        return;
    for (const struct dirent *item; (item = readdir(directory));) {
        if (!skip_prefix(item->d_name, PREFIX) || strlen(item->d_name) != strlen(TEMPLATE))
            continue;
        AUTO_CLOSE int lock = lock_directory(dirfd(directory), item->d_name);
        if (lock < 0)
            continue;
        remove_directory(lock);
        remove_entry(dirfd(directory), item->d_name); /* without /proc, it has only been emptied */
    }
    closedir(directory);
}
