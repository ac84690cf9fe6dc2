/*
 * Resolves the imports of modules, and opens libraries with dlopen() or else with rpcstack's
 * loader.
 */
#include "runtime/builtin/linking.h"

#include "base/error.h"
#include "runtime/builtin/host.h"
#include "runtime/loader/processor.h"
#include "runtime/loader/shared.h"

#include <dlfcn.h>
#include <sys/statvfs.h>
#include <utlist.h>

const struct named_address *static_libc_symbols;

static struct global_library {
    const struct image *image;
    struct global_library *next;
} *global_libraries;

static void *find_in_table(const struct named_address *table, const char *name)
{
    for (; table && table->name; table++)
        if (string_equal(table->name, name))
            return (void *)table->address;
    return nullptr;
}

/* dlsym() returns a symbol's default version. glibc's oldest memcpy() and expf() are slower. */
static void *find_in_system(const char *name)
{
    static void *libgcc;
    void *found = dlsym(RTLD_DEFAULT, name);
    if (!found && !libgcc && skip_prefix(name, "__"))
        libgcc = dlopen("libgcc_s.so.1", RTLD_LAZY);
    return found || !libgcc ? found : dlsym(libgcc, name);
}

static void *resolve_symbol(const char *name, bool has_weak_definition)
{
    if (has_weak_definition)
        return static_libc_symbols ? nullptr : dlsym(RTLD_DEFAULT, name);
    void *found = host_find_function(name);
    found = found ? found : find_in_table(compiler_helpers, name);
    found = found                 ? found
            : static_libc_symbols ? find_in_table(static_libc_symbols, name)
                                  : find_in_system(name);
    for (const struct global_library *library = global_libraries; library && !found;
         library = library->next)
        found = image_find_symbol(library->image, name);
    return found;
}

struct image *start_image(struct image *image)
{
    if (image)
        image_start(image);
    return image;
}

struct image *link_in_memory(const char *path, struct archive_member *members, size_t count)
{
    return link_objects(path, members, count, native_processor, resolve_symbol);
}

static struct image *open_with_dlopen(const char *path, bool is_global)
{
    void *handle = dlopen(path, is_global ? RTLD_LAZY | RTLD_GLOBAL : RTLD_NOW | RTLD_LOCAL);
    if (handle) {
        struct image *image = image_new(path, 0);
        image->handle = handle;
        return image;
    }
    const char *error = dlerror();
    error = skip_prefix(error, path) ? error + strlen(path) + strlen(": ") : error;
    struct statvfs mount;
    if (statvfs(path, &mount) == 0 && mount.f_flag & ST_NOEXEC)
        return fail_null("the library is on a file system that is mounted noexec; set the server's "
                         "--work-dir to a directory on another");
    set_error_with_code(strstr(error, "undefined symbol") ? ERROR_UNSUPPORTED_OBJECT : ERROR_OTHER,
                        "%s", error);
    return nullptr;
}

struct image *open_library(const char *path, bool is_global)
{
    if (check_processor_of_file(path) < 0)
        return nullptr;
    if (!static_libc_symbols)
        return open_with_dlopen(path, is_global);
    size_t size;
    char *bytes = read_file(path, &size);
    struct image *image =
        bytes ? start_image(load_shared(path, bytes, size, native_processor, resolve_symbol))
              : fail_null("%m");
    if (image && is_global) {
        struct global_library *library = NEW(struct global_library);
        library->image = image;
        LL_APPEND(global_libraries, library);
    }
    return image;
}
