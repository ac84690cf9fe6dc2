/* Unpacks a tar file, compressed or not, into memory. */
#include "runtime/loader/archive.h"

#include "base/error.h"

#include <zlib.h>

enum { BLOCK_SIZE = 512, MEMBERS_MAX = 4096 };
constexpr uint64_t CONTENTS_MAX = INT32_MAX - BLOCK_SIZE;

struct tar_header {
    char name[100], mode_and_owner[24], size[12], time[12], checksum[8], type, rest[355];
};

static uint64_t parse_octal(const char *field, size_t size)
{
    AUTO_FREE char *text = check_allocation(strndup(field, size));
    return strtoull(text, nullptr, 8);
}

static bool has_valid_checksum(const struct tar_header *header)
{
    struct tar_header copy = *header;
    memset(copy.checksum, ' ', sizeof copy.checksum);
    uint64_t sum = 0;
    for (size_t i = 0; i < BLOCK_SIZE; i++)
        sum += ((const unsigned char *)&copy)[i];
    return sum == parse_octal(header->checksum, sizeof header->checksum);
}

static void add_member(struct archive *archive, const char *name, char *bytes, size_t size)
{
    archive->members = check_allocation(
        realloc(archive->members, (archive->count + 1) * sizeof *archive->members));
    archive->members[archive->count++] = (struct archive_member){copy_string(name), bytes, size};
}

static int read_member(gzFile file, const struct tar_header *header, struct archive *archive)
{
    AUTO_FREE char *full_name = check_allocation(strndup(header->name, sizeof header->name));
    const char *name = get_basename(full_name);
    uint64_t size = parse_octal(header->size, sizeof header->size);
    if (size > CONTENTS_MAX || (uint64_t)gztell(file) + size > CONTENTS_MAX)
        return fail("the archive is over the limit of 2 GiB");
    if (archive->count == MEMBERS_MAX)
        return fail("the archive is over the limit of %d members", MEMBERS_MAX);
    size_t padded_size = roundup((size_t)size, (size_t)BLOCK_SIZE);
    AUTO_FREE char *bytes = malloc(padded_size + 1);
    if (!bytes)
        return fail_out_of_memory();
    if (gzread(file, bytes, (unsigned)padded_size) != (int)padded_size)
        return fail("the archive is truncated or damaged");
    bytes[size] = '\0';
    /* macOS keeps a file's attributes in a member of its own, named "._" and the file's name. */
    if ((header->type == '0' || header->type == '\0') && !skip_prefix(name, "._")) {
        add_member(archive, name, bytes, (size_t)size);
        bytes = nullptr;
    }
    return 0;
}

static int read_members(gzFile file, struct archive *archive)
{
    for (;;) {
        struct tar_header header;
        bool is_complete = gzread(file, &header, BLOCK_SIZE) == BLOCK_SIZE;
        if (is_complete && memcmp(&header, &(struct tar_header){}, BLOCK_SIZE) == 0)
            break;
        if (!is_complete || !has_valid_checksum(&header))
            return fail("the file is not a tar archive, or is damaged");
        if (read_member(file, &header, archive) < 0)
            return -1;
    }
    char padding[8 * BLOCK_SIZE];
    int error;
    while (gzread(file, padding, sizeof padding) > 0) /* gzip's checksum comes last */
        continue;
    gzerror(file, &error);
    return error == Z_OK ? 0 : fail("the archive is truncated or damaged");
}

int archive_read(const char *path, struct archive *archive)
{
    if (!ends_with(path, ".tar")) {
        size_t size;
        char *bytes = read_file(path, &size);
        if (bytes)
            add_member(archive, get_basename(path), bytes, size);
        return bytes ? 0 : fail("%m");
    }
    gzFile file = gzopen(path, "rbe");
    if (!file)
        return fail("%m");
    int status = read_members(file, archive);
    gzclose(file);
    return status == 0 && archive->count == 0 ? fail("the archive has no members") : status;
}

void archive_clear(struct archive *archive)
{
    for (size_t i = 0; i < archive->count; i++) {
        free(archive->members[i].name);
        free(archive->members[i].bytes);
    }
    free(archive->members);
    *archive = (struct archive){};
}
