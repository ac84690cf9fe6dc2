/* Selects how to load a file, and passes the image to the session's runtime. */
#include "session/functions/loading.h"

#include "base/error.h"
#include "base/strings.h"
#include "runtime/builtin/linking.h"
#include "runtime/loader/archive.h"
#include "runtime/loader/compiler.h"
#include "runtime/loader/processor.h"

#include <stdio.h>

bool is_object_code_path(const char *path)
{
    return ends_with(path, ".o") || ends_with(path, ".tar");
}

struct image *link_archive(const char *path)
{
    AUTO_ARCHIVE archive = {};
    if (archive_read(path, &archive) < 0)
        return nullptr;
    for (const struct archive_member *member = archive.members;
         member < archive.members + archive.count; member++) {
        if (check_processor(member->bytes, member->size) < 0)
            return nullptr;
        if (!ends_with(member->name, ".o") && !skip_prefix(member->bytes, ELFMAG)) {
            set_error_with_code(ERROR_UNSUPPORTED_OBJECT, "%s needs a compiler", member->name);
            return nullptr;
        }
    }
    return link_in_memory(path, archive.members, archive.count);
}

static struct image *open_archive(const struct session *, const char *path)
{
    return start_image(link_archive(path));
}

/*
 * dlopen() returns the earlier library for a path that it has seen, so open a replaced file by an
 * alias.
 */
static struct image *open_new_library(const struct session *session, const char *path)
{
    static struct strings opened_paths;
    bool was_opened = strings_contain(&opened_paths, path);
    AUTO_FREE char *alias = format_string("%s/.%zu-%s", session->work_directory, opened_paths.count,
                                          get_basename(path));
    strings_add(&opened_paths, was_opened ? alias : path);
    if (was_opened && symlink(path, alias) < 0)
        return fail_null("%m");
    return open_library(was_opened ? alias : path, false);
}

/* perf uses this file to symbolize code that was linked in memory. */
static void write_perf_map(const struct session *session, const struct image *image)
{
    AUTO_FREE char *path = format_string("%s/perf-%d.map", session->work_directory, getpid());
    FILE *map_file = image->file_count > 0 ? fopen(path, "ae") : nullptr;
    for (const struct image_file *file = image->files;
         map_file && file < image->files + image->file_count; file++) {
        struct elf_symbols symbols = elf_get_all_symbols(&file->elf);
        for (const elf_symbol *symbol = symbols.items; symbol < symbols.items + symbols.count;
             symbol++)
            if (get_symbol_type(symbol) == STT_FUNC && symbol->st_size > 0)
                fprintf(map_file, "%jx %jx %s\n",
                        (uintmax_t)elf_get_symbol_address(&file->elf, symbol),
                        (uintmax_t)symbol->st_size,
                        elf_get_string(&file->elf, symbols.names, symbol->st_name));
    }
    if (map_file)
        fclose(map_file);
}

struct module *load_started_image(const struct session *session, struct image *image,
                                  const char *path)
{
    if (session->is_retained)
        write_perf_map(session, image);
    return session->runtime->load_module(image, path);
}

static struct module *load_image(const struct session *session, const char *path,
                                 struct image *(*open)(const struct session *, const char *))
{
    struct image *image = open(session, path);
    if (!image && get_error_code() == ERROR_UNSUPPORTED_OBJECT &&
        session->runtime->open_back_ends) {
        session->runtime->open_back_ends(); /* a GPU back end may define the missing symbols */
        image = open(session, path);
    }
    return image ? load_started_image(session, image, path) : nullptr;
}

static struct module *load_objects(const struct session *session, const char *path)
{
    struct module *module = load_image(session, path, open_archive);
    if (module || get_error_code() != ERROR_UNSUPPORTED_OBJECT)
        return module;
    AUTO_FREE char *reason = copy_string(get_error_message());
    AUTO_FREE char *library = compile_library(path, session->work_directory);
    return library ? load_image(session, library, open_new_library)
                   : fail_null("%s, and linking with a compiler failed too: %s", reason,
                               get_error_message());
}

struct module *load_module_file(const struct session *session, const char *path)
{
    struct module *module = is_object_code_path(path) ? load_objects(session, path)
                            : ends_with(path, ".so") ? load_image(session, path, open_new_library)
                                                     : session->runtime->load_module(nullptr, path);
    if (!module && strstr(get_error_message(), "undefined symbol"))
        return fail_null("%s; give the server --load-library with the library that defines it, or "
                         "--runtime DIR if it is TVM's",
                         get_error_message());
    return module;
}
