/* Validates records, and creates each entry relative to its parent's descriptor. */
#include "protocol/exec/extractor.h"

#include "base/error.h"
#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define TEMPORARY_PREFIX ".rpcstack-"

enum { DIRECTORY_FLAGS = O_RDONLY | O_DIRECTORY | O_CLOEXEC };

char *normalize_destination(const char *path)
{
    AUTO_STRINGS components = split_string(path, "/"), names = {};
    for (size_t i = 0; i < components.count; i++)
        if (!string_equal(components.items[i], "."))
            strings_add(&names, components.items[i]);
    return strings_contain(&names, "..") ? nullptr : join_strings(&names, "/");
}

static int handle_error(struct extractor *extractor)
{
    if (extractor->policy == EXTRACT_INPUTS)
        return -1;
    log_error("%s", get_error_message());
    extractor->error_count++;
    return 0;
}

/* The error message must hold the cause. */
static int handle_write_error(struct extractor *extractor, const char *path)
{
    set_error("cannot write %s/%s: %s", extractor->directory, path, get_error_message());
    return handle_error(extractor);
}

/* Creates the directory unless it exists. */
static int open_subdirectory(int parent, const char *name, mode_t mode)
{
    struct stat status;
    if (mkdirat(parent, name, mode | S_IRWXU) < 0 && errno != EEXIST)
        return fail("%m");
    int fd = openat(parent, name, DIRECTORY_FLAGS | O_NOFOLLOW);
    if (fd >= 0)
        return fd;
    set_error("%m");
    if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(status.st_mode))
        set_error("%s is a symbolic link, which is not followed", name);
    return -1;
}

static int open_root_parent(const struct extractor *extractor, const char *path)
{
    AUTO_STRINGS components = split_string(path, "/");
    int fd = open(extractor->directory, DIRECTORY_FLAGS);
    if (fd < 0)
        return fail("%m");
    for (size_t i = 0; fd >= 0 && i + 1 < components.count; i++) {
        AUTO_CLOSE int parent = fd;
        fd = open_subdirectory(parent, components.items[i], 0777);
    }
    return fd;
}

/* The parent of the innermost target. */
static int get_parent(const struct extractor *extractor)
{
    return extractor->depth > 1 ? extractor->targets[extractor->depth - 2].fd
                                : extractor->root_parent;
}

static struct target *get_current_target(struct extractor *extractor)
{
    return extractor->depth > 0 ? &extractor->targets[extractor->depth - 1] : nullptr;
}

/* The name that the current file or link has until it is complete. */
static const char *get_initial_name(struct extractor *extractor)
{
    return extractor->policy == EXTRACT_RESULTS ? extractor->temporary_name
                                                : get_basename(get_current_target(extractor)->path);
}

static void discard_file(struct extractor *extractor)
{
    struct target *target = get_current_target(extractor);
    if (target->header.kind == RECORD_FILE && target->fd >= 0)
        unlinkat(get_parent(extractor), get_initial_name(extractor), 0);
    close_fd(&target->fd);
}

static void pop_target(struct extractor *extractor)
{
    discard_file(extractor);
    free(extractor->targets[--extractor->depth].path);
    if (extractor->depth == 0)
        close_fd(&extractor->root_parent);
}

/* Gives the current file or link its final name, or removes it if `status` is -1 with errno set. */
static int commit_entry(struct extractor *extractor, int status)
{
    const char *path = get_current_target(extractor)->path;
    int parent = get_parent(extractor);
    if (status == 0 && extractor->policy == EXTRACT_RESULTS)
        status = renameat(parent, extractor->temporary_name, parent, get_basename(path));
    if (status == 0)
        return 0;
    set_error("%m");
    unlinkat(parent, get_initial_name(extractor), 0);
    return -1;
}

/* After a name, ".." could leave through another link, so it may only lead the link's target. */
static bool is_link_contained(const char *path, const char *link_target)
{
    AUTO_STRINGS own = split_string(path, "/"), components = split_string(link_target, "/");
    size_t remaining_levels = own.count > 0 ? own.count - 1 : 0;
    for (size_t i = 0; i < components.count; i++)
        if (string_equal(components.items[i], "..")) {
            if (remaining_levels-- == 0)
                return false;
        } else if (!string_equal(components.items[i], ".")) {
            remaining_levels = 0;
        }
    return *link_target != '/';
}

static int create_link(struct extractor *extractor, const char *path, const char *link_target)
{
    if (extractor->policy == EXTRACT_RESULTS && !is_link_contained(path, link_target))
        return fail("it is a symbolic link to %s, which may lead outside the output directory",
                    link_target);
    if (symlinkat(link_target, get_parent(extractor), get_initial_name(extractor)) < 0)
        return fail("%m");
    return commit_entry(extractor, 0);
}

static int create_entry(struct extractor *extractor, struct target *target, const char *link_target)
{
    const char *name = *target->path ? get_basename(target->path) : ".";
    mode_t mode = target->header.mode & 0777;
    if (target->header.kind == RECORD_DIRECTORY)
        return target->fd = open_subdirectory(get_parent(extractor), name, mode);
    if (target->header.kind == RECORD_LINK)
        return create_link(extractor, target->path, link_target);
    target->fd = openat(get_parent(extractor), get_initial_name(extractor),
                        O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    return target->fd < 0 ? fail("%m") : 0;
}

/* Returns the relative path of the next entry, as a new string. */
static char *resolve_entry_path(struct extractor *extractor, const char *name, size_t name_size)
{
    const struct target *parent = get_current_target(extractor);
    if (!parent) {
        const char *destination = extractor->destinations->items[extractor->root_count++];
        char *path = name_size == 0 ? normalize_destination(destination) : nullptr;
        return path ? path : fail_null("the archive has an invalid entry for '%s'", destination);
    }
    AUTO_FREE char *text = check_allocation(strndup(name, MIN(name_size, NAME_MAX)));
    if (strlen(text) != name_size || !*text || strchr(text, '/') || string_equal(text, ".") ||
        string_equal(text, ".."))
        return fail_null("the archive has the invalid file name '%s'", text);
    return format_string("%s%s%s", parent->path, *parent->path ? "/" : "", text);
}

static int begin_entry(struct extractor *extractor, const struct record_header *header,
                       const char *name, const char *link_target)
{
    if (extractor->depth == ARCHIVE_DEPTH_MAX && header->kind == RECORD_DIRECTORY)
        return fail("the archive has directories nested over %d levels deep", ARCHIVE_DEPTH_MAX);
    char *path = resolve_entry_path(extractor, name, header->name_size);
    if (!path)
        return -1;
    bool is_root = extractor->depth == 0;
    struct target *target = &extractor->targets[extractor->depth++];
    *target = (struct target){path, *header, -1};
    if (is_root)
        extractor->root_parent = open_root_parent(extractor, path);
    bool has_failed = get_parent(extractor) < 0
                          ? is_root /* otherwise, the parent's error has been reported */
                          : create_entry(extractor, target, link_target) < 0;
    int status = has_failed ? handle_write_error(extractor, path) : 0;
    if (header->kind == RECORD_LINK)
        pop_target(extractor);
    return status;
}

static int write_data(struct extractor *extractor, const char *data, size_t size)
{
    const struct target *target = get_current_target(extractor);
    if (target->fd < 0 || write_all(target->fd, data, size) == 0)
        return 0;
    set_error("%m");
    discard_file(extractor);
    return handle_write_error(extractor, target->path);
}

/* Errors are ignored, because a file system such as FAT cannot store every mode. */
static void copy_attributes(int fd, const struct record_header *header)
{
    struct timespec time = {(time_t)header->modification_seconds,
                            (long)header->modification_nanoseconds};
    fchmod(fd, header->mode & 0777);
    futimens(fd, (struct timespec[]){time, time});
}

static int end_entry(struct extractor *extractor)
{
    struct target *target = get_current_target(extractor);
    int status = 0;
    /* An empty path is the directory itself, which must stay private. */
    if (target->fd >= 0 && extractor->policy == EXTRACT_INPUTS && *target->path)
        copy_attributes(target->fd, &target->header);
    if (target->fd >= 0 && target->header.kind == RECORD_FILE &&
        commit_entry(extractor, close(take_fd(&target->fd))) < 0)
        status = handle_write_error(extractor, target->path);
    pop_target(extractor);
    return status;
}

static int handle_record(struct extractor *extractor, const struct record_header *header,
                         const char *name, const char *data)
{
    const struct target *target = get_current_target(extractor);
    bool is_in_file = target && target->header.kind == RECORD_FILE;
    if (extractor_is_complete(extractor))
        return fail("the archive has more entries than were requested");
    if (header->kind == RECORD_DATA && is_in_file)
        return write_data(extractor, data, header->data_size);
    if (header->kind == RECORD_END && target)
        return end_entry(extractor);
    AUTO_FREE char *text = check_allocation(strndup(data, header->data_size));
    if (header->kind <= RECORD_LINK && !is_in_file)
        return begin_entry(extractor, header, name, text);
    if (header->kind != RECORD_ERROR)
        return fail("the archive has an unexpected record of kind %d", header->kind);
    if (is_in_file)
        pop_target(extractor);
    extractor->root_count += !target;
    set_error("%s", text);
    return handle_error(extractor);
}

int extractor_write_chunk(struct extractor *extractor, const char *chunk, size_t size)
{
    if (!*extractor->temporary_name)
        generate_random_hex(stpcpy(extractor->temporary_name, TEMPORARY_PREFIX),
                            sizeof extractor->temporary_name - strlen(TEMPORARY_PREFIX));
    for (const char *end = chunk + size; chunk < end;) {
        struct record_header header = {};
        size_t remaining_size = (size_t)(end - chunk);
        memcpy(&header, chunk, MIN(remaining_size, sizeof header));
        if ((uint64_t)sizeof header + header.name_size + header.data_size > remaining_size)
            return fail("the archive has a truncated record");
        const char *name = chunk + sizeof header, *data = name + header.name_size;
        if (handle_record(extractor, &header, name, data) < 0)
            return -1;
        chunk = data + header.data_size;
    }
    return 0;
}

bool extractor_is_complete(const struct extractor *extractor)
{
    return extractor->depth == 0 && extractor->root_count == extractor->destinations->count;
}

void extractor_close(struct extractor *extractor)
{
    while (extractor->depth > 0)
        pop_target(extractor);
}
