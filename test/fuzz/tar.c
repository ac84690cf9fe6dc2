/* Reads arbitrary bytes as an archive. */
#include "fuzz.h"

#include "os/workdir.h"
#include "runtime/loader/archive.h"

#include <fcntl.h>

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    struct workdir directory;
    if (workdir_create(nullptr, &directory) < 0)
        abort();
    AUTO_FREE char *path = format_string("%s/module.tar", directory.path);
    AUTO_CLOSE int file = open(path, O_WRONLY | O_CREAT, 0600);
    if (write_all(file, data, size) < 0)
        abort();
    AUTO_ARCHIVE archive = {};
    archive_read(path, &archive);
    for (size_t i = 0; i < archive.count; i++)
        if (strchr(archive.members[i].name, '/') ||
            archive.members[i].bytes[archive.members[i].size])
            abort();
    workdir_remove(&directory);
    return 0;
}
