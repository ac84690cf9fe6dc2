/* Upload, download, removal and listing of files. */
#include "session/functions/files.h"

#include "base/error.h"
#include "os/workdir.h"
#include "session/functions/functions.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

static bool is_within(const char *path, const char *directory)
{
    const char *rest = directory ? skip_prefix(path, directory) : nullptr;
    return rest && (!*rest || *rest == '/');
}

/* Resolves symbolic links and ".." in the parent, and fails unless the session may write there. */
static char *resolve_writable_path(const struct session *session, const char *name)
{
    AUTO_FREE char *path = resolve_session_path(session, name);
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/';)
        path[--end] = '\0';
    char *leaf = strrchr(path, '/');
    *leaf++ = '\0';
    AUTO_FREE char *parent = realpath(*path ? path : "/", nullptr);
    if (!parent)
        return fail_null("cannot resolve the parent directory %s: %m; files outside the work "
                         "directory need the server's --data-dir",
                         path);
    const char *data_directory = session->data_directory;
    if (!(is_within(parent, session->work_directory) || is_within(parent, data_directory)) ||
        !*leaf || string_equal(leaf, ".") || string_equal(leaf, ".."))
        return fail_null("the name points outside the session's work directory%s%s",
                         data_directory ? ", and outside the server's --data-dir "
                                        : "; to keep files between sessions, give the server "
                                          "--data-dir DIR and upload into that",
                         data_directory ? data_directory : "");
    return format_string("%s/%s", parent, leaf);
}

static int write_contents(struct session *session, int file, const struct value *contents)
{
    if (file < 0)
        return fail("%m");
    if (contents->type != TYPE_SPAN)
        return fail("the contents must be bytes");
    const struct span *bytes = contents->span;
    if (!bytes->data)
        return connection_read_to_file(&session->connection, file, bytes->size);
    return write_all(file, bytes->data, bytes->size) < 0 ? fail("%m") : 0;
}

/* Replaces the file by renaming, because the old one may be mapped and must survive an error. */
static int store_file(struct session *session, const char *path, const struct value *contents)
{
    AUTO_FREE char *temporary_path = resolve_session_path(session, ".upload");
    AUTO_CLOSE int file = open(temporary_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    int status = write_contents(session, file, contents);
    if (status == 0 && !string_equal(temporary_path, path)) {
        unlink(path); /* ext4 flushes a file before a rename replaces another with it */
        status = rename(temporary_path, path) < 0 ? fail("%m") : 0;
    }
    if (status < 0)
        unlink(temporary_path);
    return status;
}

/* Atomic and synced, because other slots may be reading the file and a board may lose power. */
static int store_file_durably(struct session *session, const char *path,
                              const struct value *contents)
{
    struct workdir temporary_directory;
    session->shared->has_temporary_upload = true;
    if (workdir_create(session->data_directory, &temporary_directory) < 0)
        return -1;
    AUTO_FREE char *temporary_path = format_string("%s/upload", temporary_directory.path);
    AUTO_FREE char *parent_path = get_dirname(path);
    AUTO_CLOSE int parent = open(parent_path, O_RDONLY | O_CLOEXEC);
    AUTO_CLOSE int file =
        parent < 0 ? -1 : open(temporary_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    int status = write_contents(session, file, contents);
    if (status == 0 && (fsync(file) < 0 || rename(temporary_path, path) < 0 || fsync(parent) < 0))
        status = fail("%m");
    workdir_remove(&temporary_directory);
    return status;
}

static int upload_file(const struct invocation *call)
{
    struct session *session = call->context;
    AUTO_FREE char *path = resolve_writable_path(session, call->args[0].text);
    int status = !path ? -1
                 : is_within(path, session->work_directory)
                     ? store_file(session, path, &call->args[1])
                     : store_file_durably(session, path, &call->args[1]);
    return status < 0 ? fail("cannot upload %s: %s", call->args[0].text, get_error_message()) : 0;
}

/* Files under /proc and /sys report a wrong size, so small files are read until end of file. */
static int return_small_file(struct value *result, int file, const char *path)
{
    struct buffer contents = {};
    char chunk[KIB(16)];
    ssize_t bytes_read;
    while ((bytes_read = read(file, chunk, sizeof chunk)) > 0 && buffer_size(&contents) < MIB(64))
        buffer_append(&contents, chunk, (size_t)bytes_read);
    int status = bytes_read < 0   ? fail("cannot read %s: %m", path)
                 : bytes_read > 0 ? fail("cannot download %s: no end of file after 64 MiB", path)
                                  : return_blob(result, TYPE_BYTES, buffer_data(&contents),
                                                buffer_size(&contents));
    buffer_clear(&contents);
    return status;
}

int return_file(struct value *result, const char *path)
{
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    if (file < 0 || fstat(file, &status) < 0)
        return fail("cannot open %s: %m", path);
    if (!S_ISREG(status.st_mode))
        return fail("cannot download %s: not a regular file", path);
    if ((uintmax_t)status.st_size > SIZE_MAX / 2)
        return fail("cannot download %s: %jd bytes are too large for a 32-bit server", path,
                    (intmax_t)status.st_size);
    if (status.st_size <= (off_t)KIB(64))
        return return_small_file(result, file, path);
    if (return_blob(result, TYPE_BYTES, "", 0) < 0)
        return -1;
    result->blob->file = take_fd(&file);
    result->blob->size = (size_t)status.st_size;
    return 0;
}

static int download_file(const struct invocation *call)
{
    AUTO_FREE char *path = resolve_session_path(call->context, call->args[0].text);
    return return_file(call->result, path);
}

/* Never fails: tuners remove files that do not exist, paths of their own machine, and "". */
static int remove_file(const struct invocation *call)
{
    const struct session *session = call->context;
    AUTO_FREE char *path = resolve_writable_path(session, call->args[0].text);
    if (path && !(session->retains_all_files && is_within(path, session->work_directory)))
        remove(path);
    return 0;
}

static int get_work_path(const struct invocation *call)
{
    AUTO_FREE char *path = resolve_session_path(call->context, call->args[0].text);
    return return_text(call->result, path);
}

static int list_directory(const struct invocation *call)
{
    AUTO_FREE char *path = resolve_session_path(call->context, call->args[0].text);
    struct buffer list = {};
    DIR *directory = opendir(path);
    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        AUTO_FREE char *item =
            format_string("%s%s%s,", path, ends_with(path, "/") ? "" : "/", entry->d_name);
        if (!string_equal(entry->d_name, ".") && !string_equal(entry->d_name, ".."))
            buffer_append(&list, item, strlen(item));
    }
    if (directory)
        closedir(directory);
    int status = return_blob(call->result, TYPE_STRING, buffer_data(&list), buffer_size(&list));
    buffer_clear(&list);
    return status;
}

/*
 * With a finite limit, a client splits its copies into blocks, and TVM's server, when it relays to
 * this one, forwards every block at offset 0. Without this function, a client looks it up again
 * before each copy.
 */
static int get_max_packet_size(const struct invocation *call)
{
    *call->result = INT_VALUE(INT64_MAX);
    return 0;
}

const struct native file_functions[] = {
    {"tvm.rpc.server.upload", "sb", upload_file, .streams_last_argument = true},
    {"tvm.rpc.server.download", "s", download_file},
    {"tvm.rpc.server.remove", "s", remove_file},
    {"tvm.rpc.server.workpath", "s", get_work_path},
    {"tvm.rpc.server.listdir", "s", list_directory},
    {"tvm.rpc.server.GetCRTMaxPacketSize", "", get_max_packet_size},
    {},
};
