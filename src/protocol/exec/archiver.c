/* Walks directories, one chunk at a time. */
#include "protocol/exec/archiver.h"

#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

/* Enough for a header, a name and a link's target or an error message, and then a RECORD_END. */
constexpr size_t STEP_SIZE_MAX = KIB(8);

static void append_record(struct archiver *archiver, enum record_kind kind, const char *name,
                          const struct stat *status, const char *text)
{
    struct record_header header = {kind, .name_size = (uint32_t)strlen(name),
                                   .data_size = (uint32_t)strlen(text)};
    if (status) {
        header.mode = status->st_mode & 0777;
        header.modification_seconds = status->st_mtim.tv_sec;
        header.modification_nanoseconds = (uint32_t)status->st_mtim.tv_nsec;
    }
    archiver->cursor = mempcpy(archiver->cursor, &header, sizeof header);
    archiver->cursor = mempcpy(archiver->cursor, name, header.name_size);
    archiver->cursor = mempcpy(archiver->cursor, text, header.data_size);
}

static int handle_error(struct archiver *archiver, const char *path, const char *cause)
{
    set_error("cannot read %s%s: %s", path, archiver->records_errors ? " on the device" : "",
              cause);
    if (!archiver->records_errors)
        return -1;
    append_record(archiver, RECORD_ERROR, "", nullptr, get_error_message());
    return 0;
}

static void pop_source(struct archiver *archiver)
{
    struct source *source = &archiver->sources[--archiver->depth];
    if (source->directory)
        closedir(source->directory);
    else
        close(source->fd);
    free(source->path);
}

static int add_link(struct archiver *archiver, int parent, const char *name, const char *path)
{
    char target[PATH_MAX + 1] = {};
    if (readlinkat(parent, name, target, PATH_MAX) < 0)
        return handle_error(archiver, path, strerror(errno));
    append_record(archiver, RECORD_LINK, name, nullptr, target);
    return 0;
}

static int add_entry(struct archiver *archiver, int parent, const char *name, const char *path)
{
    bool is_root = archiver->depth == 0;
    struct stat status;
    if (fstatat(parent, name, &status, is_root ? 0 : AT_SYMLINK_NOFOLLOW) < 0)
        return handle_error(archiver, path, strerror(errno));
    if (S_ISLNK(status.st_mode))
        return add_link(archiver, parent, name, path);
    bool is_directory = S_ISDIR(status.st_mode);
    if (!is_directory && !S_ISREG(status.st_mode))
        return is_root ? handle_error(archiver, path, "not a regular file or a directory") : 0;
    if (is_directory && archiver->depth == ARCHIVE_DEPTH_MAX) {
        AUTO_FREE char *cause =
            format_string("directories are nested over %d levels deep", ARCHIVE_DEPTH_MAX);
        return handle_error(archiver, archiver->sources[0].path, cause);
    }
    AUTO_CLOSE int fd = openat(parent, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    DIR *directory = fd >= 0 && is_directory ? fdopendir(fd) : nullptr;
    if (fd < 0 || (is_directory && !directory))
        return handle_error(archiver, path, strerror(errno));
    archiver->sources[archiver->depth++] =
        (struct source){copy_string(path), directory, take_fd(&fd)};
    append_record(archiver, is_directory ? RECORD_DIRECTORY : RECORD_FILE, is_root ? "" : name,
                  &status, "");
    return 0;
}

static int continue_directory(struct archiver *archiver, const struct source *source)
{
    errno = 0;
    const struct dirent *item = readdir(source->directory);
    if (!item) {
        int status = errno ? handle_error(archiver, source->path, strerror(errno)) : 0;
        append_record(archiver, RECORD_END, "", nullptr, "");
        pop_source(archiver);
        return status;
    }
    if (string_equal(item->d_name, ".") || string_equal(item->d_name, ".."))
        return 0;
    AUTO_FREE char *path = format_string("%s%s%s", source->path,
                                         ends_with(source->path, "/") ? "" : "/", item->d_name);
    return add_entry(archiver, source->fd, item->d_name, path);
}

/* Reads until end of file, because files under /proc and /sys report a wrong size. */
static int continue_file(struct archiver *archiver, const struct source *source)
{
    struct record_header header = {RECORD_DATA};
    char *data = archiver->cursor + sizeof header;
    ssize_t size = read(source->fd, data, (size_t)(archiver->end - data));
    if (size > 0) {
        header.data_size = (uint32_t)size;
        memcpy(archiver->cursor, &header, sizeof header);
        archiver->cursor = data + size;
        return 0;
    }
    int status = size < 0 ? handle_error(archiver, source->path, strerror(errno)) : 0;
    if (size == 0)
        append_record(archiver, RECORD_END, "", nullptr, "");
    pop_source(archiver);
    return status;
}

static int add_next_record(struct archiver *archiver)
{
    if (archiver->depth == 0) {
        const char *path = archiver->paths->items[archiver->root_count++];
        return add_entry(archiver, AT_FDCWD, path, path);
    }
    const struct source *source = &archiver->sources[archiver->depth - 1];
    return source->directory ? continue_directory(archiver, source)
                             : continue_file(archiver, source);
}

ssize_t archiver_read_chunk(struct archiver *archiver, char chunk[static EXEC_CHUNK_SIZE])
{
    archiver->cursor = chunk;
    archiver->end = chunk + EXEC_CHUNK_SIZE;
    while ((size_t)(archiver->end - archiver->cursor) >= STEP_SIZE_MAX &&
           (archiver->depth > 0 || archiver->root_count < archiver->paths->count))
        if (add_next_record(archiver) < 0)
            return -1;
    return archiver->cursor - chunk;
}

void archiver_close(struct archiver *archiver)
{
    while (archiver->depth > 0)
        pop_source(archiver);
}
