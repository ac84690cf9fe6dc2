/*
 * TVM loads modules only from files, or from symbols that are registered under a system library
 * prefix. An image that was linked in memory becomes a module, GPU code included, by the second
 * way.
 */
#include "runtime/installed/module_import.h"

#include "base/error.h"
#include "runtime/builtin/host.h"

#include <utlist.h>

#define FUNCTION_PREFIX "__tvm_ffi_"

/* Never closed, because objects that their code created may outlive the module. */
static struct imported_image {
    struct image *image;
    struct imported_image *next;
} *imported_images;

static struct module *import_linked_image(const struct module_importer *importer,
                                          const struct image *image)
{
    static unsigned count;
    AUTO_FREE char *prefix = format_string("rpcstack%u_", count++);
    for (const struct export *export = image->exports; export; export = export->hh.next) {
        const char *function = skip_prefix(export->name, FUNCTION_PREFIX);
        AUTO_FREE char *variable_name = format_string("%s%s", prefix, export->name);
        AUTO_FREE char *function_name =
            function ? format_string(FUNCTION_PREFIX "%s%s", prefix, function) : nullptr;
        importer->register_symbol(variable_name, export->address);
        if (function_name)
            importer->register_symbol(function_name, export->address);
    }
    return importer->get_system_library(prefix);
}

struct module *import_image(const struct module_importer *importer, struct image *image,
                            const char *path)
{
    if (!image)
        return importer->load_file(path);
    if (library_detect_abi(image) != importer->abi)
        return host_create_module(image);
    struct imported_image *entry = NEW(struct imported_image);
    entry->image = image;
    LL_PREPEND(imported_images, entry);
    /* TVM resolves a symbol that a prefix lacks in the unprefixed system library. */
    if (!image->handle && (!importer->register_symbol || library_has_system_symbols())) {
        set_error_with_code(ERROR_UNSUPPORTED_OBJECT, "%s",
                            importer->register_symbol
                                ? "beside a system library, TVM opens only libraries"
                                : "this TVM opens only libraries");
        return nullptr;
    }
    struct module *module =
        image->handle ? importer->load_file(image->name) : import_linked_image(importer, image);
    if (module) /* slots were renamed in 0.26, and each release fills only those that it knows */
        host_fill_empty_slots(image);
    return module;
}
