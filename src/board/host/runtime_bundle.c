/* Separates host and board values of --runtime, and lists the libraries of those on the host. */
#include "board/host/runtime_bundle.h"

#include "base/error.h"
#include "config/raw_settings.h"
#include "runtime/installed/locate.h"

#include <fcntl.h>
#include <stdio.h>

/* Other settings, such as a --via command that holds a password, never leave the host. */
static const char *const board_setting_names[] = {
    "work-dir", "data-dir", "keep", "keep-all", "load-library", "cpus", "max-session", "no-fork"};

static int split_runtimes(const struct settings *settings, struct installations *host_runtimes,
                          char **board_runtimes)
{
    AUTO_STRINGS values = split_string(settings->runtime, "\n");
    AUTO_STRINGS host_values = {}, board_values = {};
    for (size_t i = 0; i < values.count; i++) {
        const char *value = values.items[i], *board_path = skip_prefix(value, "board:");
        strings_add(board_path || runtime_is_automatic(value) ? &board_values : &host_values,
                    board_path ? board_path : value);
    }
    AUTO_FREE char *host_paths = join_strings(&host_values, "\n");
    *board_runtimes = join_strings(&board_values, "\n");
    if (runtime_locate(host_paths, host_runtimes) < 0)
        return fail("%s; write board:DIR for a directory that is on the board",
                    get_error_message());
    return 0;
}

int runtime_bundle_check(const struct settings *settings)
{
    AUTO_INSTALLATIONS host_runtimes = {};
    AUTO_FREE char *board_runtimes = nullptr;
    return split_runtimes(settings, &host_runtimes, &board_runtimes);
}

static struct strings list_libraries(const char *directory)
{
    struct strings libraries = {};
    AUTO_FREE char *runtime = locate_runtime_library(directory);
    AUTO_FREE char *ffi = locate_ffi_library(directory);
    if (runtime)
        strings_add(&libraries, runtime);
    if (ffi)
        strings_add(&libraries, ffi);
    AUTO_STRINGS back_ends = locate_back_ends(directory);
    strings_extend(&libraries, &back_ends);
    return libraries;
}

static int hash_bundle(const struct strings *libraries, struct bundle *bundle)
{
    if (libraries->count > BUNDLE_FILES_MAX)
        return fail("runtime: %zu libraries exceed the limit of %d", libraries->count,
                    BUNDLE_FILES_MAX);
    bundle->file_count = libraries->count;
    for (size_t i = 0; i < libraries->count; i++) {
        const char *path = libraries->items[i];
        struct bundle_file *file = &bundle->files[i];
        if (strlen(get_basename(path)) >= sizeof file->name)
            return fail("runtime: the name of %s exceeds %zu bytes", path, sizeof file->name - 1);
        snprintf(file->name, sizeof file->name, "%s", get_basename(path));
        if (digest_compute_file(path, &file->digest, &(uint64_t){0}) < 0)
            return fail("runtime: cannot read %s: %m", path);
    }
    bundle->digest = digest_compute(bundle->files, bundle->file_count * sizeof *bundle->files);
    return 0;
}

int runtime_bundle_encode_config(const struct settings *settings, struct bundle_paths *paths,
                                 struct buffer *bytes)
{
    AUTO_INSTALLATIONS host_runtimes = {};
    AUTO_FREE char *board_runtimes = nullptr;
    if (split_runtimes(settings, &host_runtimes, &board_runtimes) < 0)
        return -1;
    struct agent_config config = {};
    for (size_t i = 0; i < GENERATIONS; i++) {
        if (!host_runtimes.directories[i])
            continue;
        struct strings *libraries = &paths->files[config.bundle_count];
        strings_clear(libraries);
        *libraries = list_libraries(host_runtimes.directories[i]);
        if (hash_bundle(libraries, &config.bundles[config.bundle_count++]) < 0)
            return -1;
    }
    for (size_t i = 0; i < COUNT(board_setting_names); i++)
        raw_settings_set(&config.settings, board_setting_names[i],
                         raw_settings_get(&settings->raw, board_setting_names[i]));
    raw_settings_set(&config.settings, "runtime", *board_runtimes ? board_runtimes : "builtin");
    agent_config_encode(settings->env, &config, bytes);
    raw_settings_clear(&config.settings);
    return 0;
}

int runtime_bundle_open_file(const struct bundle_paths *paths, int bundle_index, int file_index)
{
    if (bundle_index < 0 || bundle_index >= BUNDLES_MAX ||
        (size_t)file_index >= paths->files[bundle_index].count)
        return fail("the agent requested file %d of runtime bundle %d, which does not exist",
                    file_index, bundle_index);
    const char *path = paths->files[bundle_index].items[file_index];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? fail("runtime: cannot read %s: %m", path) : fd;
}
