/* Extracts arbitrary bytes as fetched results, which must stay within the requested path. */
#include "fuzz.h"

#include "base/log.h"
#include "os/workdir.h"
#include "protocol/exec/extractor.h"

#include <dirent.h>

static void discard_line(int, const char *)
{
}

static void check_only_entry(const char *path, const char *expected_name)
{
    DIR *directory = opendir(path);
    for (const struct dirent *item; directory && (item = readdir(directory));)
        if (!string_equal(item->d_name, ".") && !string_equal(item->d_name, "..") &&
            !string_equal(item->d_name, expected_name))
            abort();
    if (directory)
        closedir(directory);
}

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    struct workdir directory;
    log_redirect(discard_line);
    if (workdir_create(nullptr, &directory) < 0)
        abort();
    AUTO_FREE char *output = format_string("%s/output", directory.path);
    AUTO_STRINGS destinations = split_string("result result result/a/b", " ");
    struct extractor extractor = {EXTRACT_RESULTS, output, &destinations};
    make_directories(output);
    extractor_write_chunk(&extractor, data, size);
    extractor_close(&extractor);
    check_only_entry(directory.path, "output");
    check_only_entry(output, "result");
    workdir_remove(&directory);
    return 0;
}
