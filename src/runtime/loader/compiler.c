/* Unpacks a module, and runs one compiler command on it. */
#include "runtime/loader/compiler.h"

#include "base/error.h"
#include "base/strings.h"
#include "os/memory.h"
#include "os/process.h"
#include "os/workdir.h"
#include "runtime/loader/archive.h"
#include "runtime/loader/processor.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/wait.h>

static const char *get_environment_or(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && value[strspn(value, " \t")] ? value : fallback;
}

static int run_compiler(char *const argv[])
{
    /*
     * Use a file, not a pipe, so that a process that outlives the compiler cannot block the read.
     */
    AUTO_CLOSE int output = create_memory_file("compiler", 0);
    pid_t pid = output < 0 ? fail("%m") : spawn_program(argv, output, false);
    int status;
    if (pid < 0)
        return -1;
    while (waitpid(pid, &status, 0) < 0)
        if (errno != EINTR)
            return fail("cannot wait for %s: %m", argv[0]);
    if (status == 0)
        return 0;
    char diagnostics[KIB(1)] = "";
    AUTO_FREE char *exit_description = describe_exit(status);
    return fail("%s %s:\n%s", argv[0], exit_description,
                pread(output, diagnostics, sizeof diagnostics - 1, 0) > 0 ? diagnostics : "");
}

static int extract_archive(const char *path, const char *directory, struct strings *paths)
{
    AUTO_ARCHIVE archive = {};
    if (archive_read(path, &archive) < 0)
        return -1;
    for (const struct archive_member *member = archive.members;
         member < archive.members + archive.count; member++) {
        if (check_processor(member->bytes, member->size) < 0)
            return -1;
        /* A member's name has no directory part, and the index makes it unique. */
        AUTO_FREE char *location =
            format_string("%s/%td-%s", directory, member - archive.members, member->name);
        AUTO_CLOSE int file = open(location, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (file < 0 || write_all(file, member->bytes, member->size) < 0)
            return fail("%m");
        strings_add(paths, location);
    }
    return 0;
}

static int compile_archive(const char *path, const char *temporary_directory, const char *library)
{
    AUTO_STRINGS command =
        split_string(get_environment_or("CXX", get_environment_or("CC", "c++")), " \t");
    const char *options[] = {"-shared", "-fPIC", "-o", library};
    for (size_t i = 0; i < COUNT(options); i++)
        strings_add(&command, options[i]);
    if (extract_archive(path, temporary_directory, &command) < 0)
        return -1;
    strings_add(&command, "-lm");
    return run_compiler(command.items);
}

char *compile_library(const char *path, const char *directory)
{
    AUTO_FREE char *library = format_string("%s/%s.so", directory, get_basename(path));
    struct workdir temporary_directory;
    if (workdir_create(directory, &temporary_directory) < 0)
        return nullptr;
    int status = compile_archive(path, temporary_directory.path, library);
    workdir_remove(&temporary_directory);
    return status < 0 ? nullptr : copy_string(library);
}
