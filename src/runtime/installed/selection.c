/* Opens an installed runtime, and then the libraries of --load-library. */
#include "runtime/installed/selection.h"

#include "base/error.h"
#include "runtime/builtin/builtin.h"
#include "runtime/builtin/host.h"
#include "runtime/builtin/linking.h"
#include "runtime/installed/current.h"
#include "runtime/installed/old.h"

#include <dlfcn.h>

static struct {
    char *directories[GENERATIONS];
    const struct runtime *open_runtime;
    enum generation generation; /* of open_runtime */
    struct strings extensions;
    struct image **loaded; /* never closed */
} selection;

static bool has_both_generations()
{
    return selection.directories[GENERATION_CURRENT] && selection.directories[GENERATION_OLD];
}

static int open_installed(enum generation generation)
{
    const char *directory = selection.directories[generation];
    if (!directory || selection.open_runtime)
        return 0;
    selection.generation = generation;
    selection.open_runtime =
        static_libc_symbols
            ? fail_null("this board has no glibc 2.28 or later, which the libraries need")
        : generation == GENERATION_OLD ? old_runtime_open(directory)
                                       : current_runtime_open(directory);
    if (selection.open_runtime)
        return 0;
    host_stop_forwarding();
    return fail("cannot use TVM's libraries in %s: %s; name others, or use --runtime builtin",
                directory, get_error_message());
}

int runtimes_configure(const struct installations *installations)
{
    for (enum generation generation = 0; generation < GENERATIONS; generation++) {
        const char *directory = installations->directories[generation];
        free(selection.directories[generation]);
        selection.directories[generation] = directory ? copy_string(directory) : nullptr;
    }
    return has_both_generations()
               ? 0
               : open_installed(selection.directories[GENERATION_OLD] ? GENERATION_OLD
                                                                      : GENERATION_CURRENT);
}

static int load_extensions()
{
    AUTO_STRINGS paths = selection.extensions;
    selection.extensions = (struct strings){};
    if (paths.count > 0)
        selection.loaded = check_allocation(calloc(paths.count, sizeof(struct image *)));
    for (size_t i = 0; i < paths.count; i++) {
        /*
         * As in TVM, try a relative name in the current directory, then in the dynamic linker's
         * path.
         */
        const char *path = paths.items[i];
        AUTO_FREE char *absolute = realpath(path, nullptr);
        const struct image *image = selection.loaded[i] =
            open_library(absolute ? absolute : path, true);
        if (!image)
            return fail("load-library: %s: %s", path, get_error_message());
        if (!selection.open_runtime && image->handle &&
            dlsym(image->handle, "TVMFFIFunctionGetGlobal"))
            return fail(
                "load-library: %s is linked with TVM's libraries, so it needs --runtime DIR", path);
    }
    return 0;
}

int runtimes_add_libraries(const struct strings *libraries)
{
    for (size_t i = 0; i < libraries->count; i++) { /* a session will change the directory */
        AUTO_FREE char *absolute =
            has_both_generations() ? realpath(libraries->items[i], nullptr) : nullptr;
        strings_add(&selection.extensions, absolute ? absolute : libraries->items[i]);
    }
    return has_both_generations() ? 0 : load_extensions();
}

const struct runtime *get_open_runtime()
{
    return selection.open_runtime ? selection.open_runtime : &builtin_runtime;
}

const struct runtime *select_runtime(enum generation generation)
{
    if (open_installed(generation) < 0 || load_extensions() < 0)
        return nullptr;
    if (selection.open_runtime && selection.generation == generation)
        return selection.open_runtime;
    host_stop_forwarding();
    return &builtin_runtime;
}
