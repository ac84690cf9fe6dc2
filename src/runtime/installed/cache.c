/* A direct-mapped cache of 256 files, so that a tuning run cannot fill the disk. */
#include "runtime/installed/cache.h"

#include "base/digest.h"
#include "os/state_directory.h"
#include "os/workdir.h"

#include <fcntl.h>
#include <sys/stat.h>

constexpr size_t ENTRY_MAX = MIB(16);

/* The digests detect a file that a crash or a concurrent writer left incomplete. */
struct header {
    struct digest key, contents;
};

static char *get_entry_directory()
{
    AUTO_FREE char *cache = get_cache_directory();
    return cache ? format_string("%s/compiled", cache) : nullptr;
}

static char *get_entry_path(const char *directory, const struct digest *key)
{
    return format_string("%s/%.2s", directory, key->text);
}

bool cache_find_entry(const char *key, struct value *bytes)
{
    struct header expected = {digest_compute(key, strlen(key))};
    AUTO_FREE char *directory = get_entry_directory();
    AUTO_FREE char *path = directory ? get_entry_path(directory, &expected.key) : nullptr;
    size_t size = 0;
    AUTO_FREE char *entry = path ? read_file(path, &size) : nullptr;
    if (!entry || size < sizeof expected)
        return false;
    expected.contents = digest_compute(entry + sizeof expected, size -= sizeof expected);
    return memcmp(entry, &expected, sizeof expected) == 0 &&
           return_blob(bytes, TYPE_BYTES, entry + sizeof expected, size) == 0;
}

void cache_store_entry(const char *key, const struct blob *bytes)
{
    AUTO_FREE char *directory = get_entry_directory();
    if (!directory || bytes->size > ENTRY_MAX || make_directories(directory) < 0 ||
        chmod(directory, 0700) < 0)
        return;
    struct header header = {digest_compute(key, strlen(key)),
                            digest_compute(bytes->data, bytes->size)};
    AUTO_FREE char *path = get_entry_path(directory, &header.key);
    AUTO_CLOSE int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (write_all(file, &header, sizeof header) == 0)
        write_all(file, bytes->data, bytes->size);
}
