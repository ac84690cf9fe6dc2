/* Reads the names and headers of checkpoint files. */
#include "vars/checkpoint/catalog.h"

#include "base/error.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <utlist.h>

/* Removes ".PREFIXNUMBER" from the end of `name`, and returns the number or -1. */
static long long remove_number_suffix(char *name, const char *prefix)
{
    long long number;
    char *dot = strrchr(name, '.');
    const char *digits = dot ? skip_prefix(dot + 1, prefix) : nullptr;
    if (!digits || parse_integer(digits, 0, INT64_MAX, &number) < 0)
        return -1;
    *dot = '\0';
    return number;
}

static int open_file(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return fd < 0 ? fail("%m") : fd;
}

int catalog_open_entry(const struct catalog_entry *entry)
{
    if (entry->fd < 0)
        return open_file(entry->part.path);
    int fd = fcntl(entry->fd, F_DUPFD_CLOEXEC, 0);
    return fd < 0 ? fail("%m") : fd;
}

static void read_header(struct catalog_entry *entry, const char *path, int64_t step)
{
    struct file_reader reader;
    struct part *part = &entry->part;
    if (entry->fd >= 0 && file_reader_begin(&reader, entry->fd, nullptr) == 0 &&
        file_reader_read_part(&reader, part) == 0 && part->state.step == step) {
        entry->data_entry = part->same_as ? nullptr : entry;
        entry->has_variables = file_reader_get_remaining_size(&reader) > 0;
    } else {
        codec_clear(&part_schema, part);
        *part = (struct part){.state.step = step, .shard_index = -1};
    }
    free((char *)part->path);
    part->path = copy_string(path);
}

/* Returns false if the file has been removed since the directory was listed. */
static bool add_entry(struct catalog *catalog, const char *directory, const char *name)
{
    if (!ends_with(name, CHECKPOINT_SUFFIX) && !ends_with(name, SAME_SUFFIX))
        return true;
    AUTO_FREE char *shard_name = format_string("%.*s", (int)(strrchr(name, '.') - name), name);
    remove_number_suffix(shard_name, "r");
    long long step = remove_number_suffix(shard_name, "");
    AUTO_FREE char *service_name = copy_string(shard_name);
    if (step < 0 || remove_number_suffix(service_name, "") < 0)
        return true;
    AUTO_FREE char *path = format_string("%s/%s", directory, name);
    int fd = open_file(path);
    if (fd < 0 && lstat(path, &(struct stat){}) < 0 && errno == ENOENT)
        return false;
    struct catalog_entry *entry = NEW(struct catalog_entry);
    *entry = (struct catalog_entry){
        .shard_name = copy_string(shard_name), .service_name = copy_string(service_name), .fd = fd};
    read_header(entry, path, step);
    DL_APPEND(catalog->entries, entry);
    if (!catalog->keeps_files_open)
        close_fd(&entry->fd);
    if (catalog->on_progress)
        catalog->on_progress();
    return true;
}

const struct catalog_entry *catalog_find_data(const struct catalog *catalog,
                                              const struct state *state, int64_t shard_index)
{
    const struct catalog_entry *entry;
    DL_FOREACH (catalog->entries, entry)
        if (entry->part.shard_index == shard_index && entry->data_entry &&
            can_reach_state(&entry->part, state))
            return entry->data_entry;
    return nullptr;
}

int catalog_read(struct catalog *catalog, const char *directory)
{
    /* If a running job prunes a listed file, the listing may lack the files that replace it. */
    for (bool is_consistent = false; !is_consistent;) {
        catalog_clear(catalog);
        DIR *listing = opendir(directory);
        if (!listing)
            return fail("cannot read %s: %m", directory);
        is_consistent = true;
        for (const struct dirent *file; (file = readdir(listing));)
            is_consistent &= add_entry(catalog, directory, file->d_name);
        closedir(listing);
    }
    struct catalog_entry *entry;
    DL_FOREACH (catalog->entries, entry) {
        struct part *part = &entry->part;
        if (part->same_as &&
            !(entry->data_entry = catalog_find_data(catalog, part->same_as, part->shard_index)))
            part->shard_index = -1;
    }
    return 0;
}

void catalog_clear(struct catalog *catalog)
{
    struct catalog_entry *entry, *next;
    DL_CONCAT(catalog->entries, catalog->hidden_entries);
    DL_FOREACH_SAFE (catalog->entries, entry, next) {
        codec_clear(&part_schema, &entry->part);
        close_fd(&entry->fd);
        free(entry->shard_name);
        free(entry->service_name);
        free(entry);
    }
    catalog->entries = catalog->hidden_entries = nullptr;
}

void catalog_hide_entry(struct catalog *catalog, struct catalog_entry *entry)
{
    DL_DELETE(catalog->entries, entry);
    DL_APPEND(catalog->hidden_entries, entry);
}

struct part_list catalog_list_parts(const struct catalog *catalog, size_t extra_count)
{
    const struct catalog_entry *entry;
    size_t entry_count;
    DL_COUNT(catalog->entries, entry, entry_count);
    struct part_list parts = {
        check_allocation(calloc(entry_count + extra_count + 1, sizeof(struct part)))};
    DL_FOREACH (catalog->entries, entry)
        parts.items[parts.count++] = entry->part;
    return parts;
}

struct state_list catalog_find_complete_states(const struct catalog *catalog,
                                               int preferred_shard_count)
{
    struct part_list parts = catalog_list_parts(catalog, 0);
    struct state_list states;
    if (find_complete_states(parts, preferred_shard_count, &states) < 0)
        exit_out_of_memory();
    free(parts.items);
    return states;
}

static int verify_entry(const struct catalog *catalog, const struct catalog_entry *entry)
{
    struct file_reader reader;
    AUTO_CLOSE int fd = catalog_open_entry(entry);
    if (fd < 0 || file_reader_begin(&reader, fd, catalog->on_progress) < 0 ||
        file_reader_verify(&reader) < 0)
        return wrap_error("%s: %s", entry->part.path, get_error_message());
    if (!entry->data_entry && !entry->part.same_as)
        return fail("%s: the header does not have the step in the file's name", entry->part.path);
    return 0;
}

static bool belongs_to_state(const struct catalog_entry *entry, const struct state *state)
{
    return state && entry->data_entry && can_reach_state(&entry->part, state);
}

int catalog_check_newer_files(const struct catalog *catalog, const struct state *state,
                              const char *shard_name)
{
    AUTO_STATE_LIST complete_states = catalog_find_complete_states(catalog, 0);
    const struct catalog_entry *entry;
    DL_FOREACH (catalog->entries, entry) {
        if ((shard_name && !string_equal(shard_name, entry->shard_name)) ||
            (state && entry->part.state.step < state->step) || belongs_to_state(entry, state) ||
            belongs_to_state(entry, find_same_save(&complete_states, &entry->part.state)))
            continue;
        if (verify_entry(catalog, entry) < 0)
            return -1;
    }
    return 0;
}
