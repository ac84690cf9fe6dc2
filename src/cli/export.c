/* The `export` command. */
#include "base/error.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/error_report.h"
#include "cli/table.h"
#include "os/process.h"
#include "os/temp_file.h"
#include "vars/checkpoint/safetensors.h"

#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <utlist.h>

/* Every state has a shard 0, so two service names for that shard mean two services. */
static int check_single_service(const struct catalog *catalog, const char *directory)
{
    const char *service_name = nullptr;
    const struct catalog_entry *entry;
    DL_FOREACH (catalog->entries, entry) {
        if (entry->part.shard_index != 0)
            continue;
        if (service_name && !string_equal(service_name, entry->service_name))
            return fail("%s holds the checkpoints of both %s and %s; link the files of one into a "
                        "separate directory",
                        directory, service_name, entry->service_name);
        service_name = entry->service_name;
    }
    return 0;
}

static void add_checkpoint_row(struct strings *cells, long long step, long long shard_count,
                               const char *status)
{
    table_add_integer(cells, step);
    table_add_integer(cells, shard_count);
    table_add_text(cells, status);
}

static void print_checkpoints(const struct catalog *catalog, const struct state_list *states)
{
    struct strings cells = {};
    for (const struct state *state = states->items; state < states->items + states->count; state++)
        if (state == states->items || state->step != state[-1].step)
            add_checkpoint_row(&cells, state->step, state->shard_count, "complete");
    const struct catalog_entry *entry;
    DL_FOREACH (catalog->entries, entry) {
        const struct state *state = &entry->part.state;
        if (find_same_save(states, state) || entry->part.same_as)
            continue;
        AUTO_FREE char *status = format_string("%s: %s", entry->data_entry ? "partial" : "damaged",
                                               get_basename(entry->part.path));
        add_checkpoint_row(&cells, state->step,
                           entry->data_entry ? (long long)state->shard_count : -1, status);
    }
    table_print(nullptr, "STEP SHARDS STATE", &cells);
}

static int print_tensors(const struct catalog *catalog, const struct state *state)
{
    json_auto_t *header = safetensors_create_header(catalog, state);
    if (!header)
        return -1;
    struct strings cells = {};
    const char *name;
    json_t *tensor;
    json_object_foreach (header, name, tensor) {
        AUTO_FREE char *shape = json_dumps(json_object_get(tensor, "shape"), 0);
        table_add_text(&cells, name);
        table_add_text(&cells, json_string_value(json_object_get(tensor, "dtype")));
        table_add_text(&cells, shape);
    }
    AUTO_FREE char *title = format_string("At step %jd:", (intmax_t)state->step);
    table_print(title, "TENSOR TYPE SHAPE", &cells);
    return 0;
}

static int write_output_file(const char *path, const struct catalog *catalog,
                             const struct state *state)
{
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return fail("cannot write %s: not a regular file", path);
    if (ends_with(path, CHECKPOINT_SUFFIX) || ends_with(path, SAME_SUFFIX))
        return fail("cannot write %s: the suffix is reserved for checkpoints", path);
    AUTO_FREE char *resolved_path = realpath(path, nullptr);
    const char *final_path = resolved_path ? resolved_path : path;
    signal(SIGXFSZ, SIG_IGN);
    AUTO_CLOSE int fd = temp_file_open(final_path);
    if (fd < 0)
        return fail("cannot write %s: %m", path);
    int result = safetensors_write(fd, catalog, state);
    if (result == 0 && temp_file_commit(fd, final_path) < 0)
        result = fail("%m");
    if (result == 0)
        return 0;
    temp_file_discard();
    return fail("cannot write %s: %s", path, get_error_message());
}

int command_export(const struct arguments *arguments)
{
    const char *directory = arguments->flags.checkpoint_dir;
    if (!directory || arguments->operands.count > 1) {
        set_error("export needs --checkpoint-dir, and takes at most one file");
        return report_error(EXIT_USAGE);
    }
    set_open_file_limit(INT32_MAX);
    AUTO_CATALOG catalog = {.keeps_files_open = true};
    if (catalog_read(&catalog, directory) < 0 || check_single_service(&catalog, directory) < 0)
        return -1;
    if (!catalog.entries)
        return fail("%s holds no checkpoint", directory);
    AUTO_STATE_LIST states = catalog_find_complete_states(&catalog, 0);
    const struct state *newest = states.count > 0 ? states.items : nullptr;
    if (arguments->operands.count == 0) {
        print_checkpoints(&catalog, &states);
        return newest ? print_tensors(&catalog, newest) : 0;
    }
    if (catalog_check_newer_files(&catalog, newest, nullptr) < 0)
        return -1;
    if (!newest)
        return fail("%s holds no checkpoint that has the files of all its shards", directory);
    return write_output_file(arguments->operands.items[0], &catalog, newest);
}
