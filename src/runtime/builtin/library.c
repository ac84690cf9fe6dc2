/* Finds the kernels of an image, and calls them with its ABI. */
#include "runtime/builtin/library.h"

#include "base/error.h"
#include "runtime/legacy.h"
#include "runtime/registry.h"

#include <dlfcn.h>
#include <utlist.h>

#define SYMBOL_PREFIX "__tvm_ffi_"
#define LEGACY_ENTRY "__tvm_main__"

struct reference_list {
    struct object *object;
    struct reference_list *next;
};

struct library {
    struct module module;
    struct image *image; /* nullptr for a system library */
    char *prefix;
    bool is_legacy;
    void **context; /* the image's variable that points to this structure, or nullptr */
    struct reference_list *imports;
};

struct kernel {
    struct function function;
    void *code;
    struct library *library;
};

static struct system_symbol {
    char *name;
    void *address;
    bool is_legacy;
    struct system_symbol *next;
} *system_symbols;

static int fail_with_kernel_error()
{
    return *get_error_message() ? -1 : fail("the kernel failed without an error message");
}

static int call_kernel(struct function *function, const struct value *args, int count,
                       struct value *result)
{
    int (*code)(void *, const struct value *, int32_t, struct value *) =
        ((struct kernel *)function)->code;
    if (code(nullptr, args, count, result) != 0) {
        *result = (struct value){};
        return fail_with_kernel_error();
    }
    if (result->type < TYPE_OBJECT)
        return 0;
    *result = (struct value){};
    return fail("the kernel returned an object, which the built-in runtime cannot hold; %s",
                get_runtime_advice());
}

static int call_legacy_kernel(struct function *function, const struct value *args, int count,
                              struct value *result)
{
    legacy_kernel *code = ((struct kernel *)function)->code;
    return legacy_call_kernel(code, args, count, result) < 0 ? fail_with_kernel_error() : 0;
}

static void dispose_kernel(struct object *object)
{
    object_release(((struct kernel *)object)->library);
}

/*
 * In old LLVM code this symbol is the entry function's name, and in old C code the function itself.
 */
static const char *get_entry_name(const struct image *image)
{
    const char *marker = image ? image_find_symbol(image, LEGACY_ENTRY) : nullptr;
    if (!marker)
        return "main";
    return *marker && image_find_symbol(image, marker) ? marker : LEGACY_ENTRY;
}

static void *find_code(const struct library *library, const char *name, bool *is_legacy)
{
    *is_legacy = library->is_legacy;
    if (string_equal(name, LEGACY_ENTRY) || string_equal(name, "main"))
        name = get_entry_name(library->image);
    AUTO_FREE char *symbol = format_string(SYMBOL_PREFIX "%s%s", library->prefix, name);
    const char *unprefixed_symbol = symbol + strlen(SYMBOL_PREFIX);
    if (library->image)
        return image_find_symbol(library->image, library->is_legacy ? unprefixed_symbol : symbol);
    const struct system_symbol *entry;
    LL_FOREACH (system_symbols, entry)
        if (string_equal(entry->name, entry->is_legacy ? unprefixed_symbol : symbol)) {
            *is_legacy = entry->is_legacy;
            return entry->address;
        }
    return nullptr;
}

static int find_in_imports(const struct library *library, const char *name, struct value *result)
{
    for (const struct reference_list *node = library->imports; node && !result->type;
         node = node->next) {
        struct module *child = (struct module *)node->object;
        if (child->find(child, name, true, result) < 0)
            return -1;
    }
    return 0;
}

static int find_function(struct module *module, const char *name, bool in_imports,
                         struct value *result)
{
    struct library *library = (struct library *)module;
    bool is_legacy;
    void *code = find_code(library, name, &is_legacy);
    if (!code)
        return in_imports ? find_in_imports(library, name, result) : 0;
    struct kernel *kernel = object_new(sizeof *kernel, TYPE_FUNCTION, dispose_kernel);
    kernel->function.call = is_legacy ? call_legacy_kernel : call_kernel;
    kernel->code = code;
    kernel->library = object_retain(library);
    return return_object(result, kernel);
}

static bool imports_transitively(const struct module *module, const struct module *target)
{
    if (module->find != find_function)
        return false;
    bool found = module == target;
    for (const struct reference_list *node = ((const struct library *)module)->imports; node;
         node = node->next)
        found = found || imports_transitively((const struct module *)node->object, target);
    return found;
}

static void append_reference(struct reference_list **list, void *object)
{
    struct reference_list *node = NEW(struct reference_list);
    node->object = object;
    LL_APPEND(*list, node);
}

static int import_module(struct module *parent, struct module *child)
{
    if (imports_transitively(child, parent))
        return fail("a module cannot import itself, directly or through others: that is a cycle");
    append_reference(&((struct library *)parent)->imports, object_retain(child));
    return 0;
}

static void dispose_library(struct object *object)
{
    struct library *library = (struct library *)object;
    struct reference_list *node, *next;
    LL_FOREACH_SAFE (library->imports, node, next) {
        object_release(node->object);
        free(node);
    }
    free(library->prefix);
    if (library->context && *library->context == library) /* the file may be loaded twice */
        *library->context = nullptr;
    if (library->image && !system_symbols) /* system symbols may point into the image */
        image_close(library->image);
}

static struct library *library_new(struct image *image, const char *prefix)
{
    struct library *library = object_new(sizeof *library, TYPE_MODULE, dispose_library);
    library->module.find = find_function;
    library->module.import = import_module;
    library->image = image;
    library->prefix = copy_string(prefix);
    return library;
}

enum library_abi library_detect_abi(const struct image *image)
{
    bool has_legacy_entry = image_find_symbol(image, LEGACY_ENTRY);
    if (image_find_symbol(image, "__tvm_ffi_library_ctx") ||
        (has_legacy_entry && image_find_symbol(image, "__TVMFFIErrorSetRaisedFromCStr")))
        return ABI_0_21;
    return has_legacy_entry || image_find_symbol(image, "__tvm_module_ctx") ||
                   image_find_symbol(image, "__TVMAPISetLastError")
               ? ABI_LEGACY
               : ABI_CURRENT;
}

bool library_embeds_modules(const struct image *image)
{
    return image_find_symbol(image, "__tvm_ffi__library_bin") ||
           image_find_symbol(image, "__tvm_dev_mblob");
}

static int check_runnable(const struct image *image, enum library_abi abi)
{
    const char *name = get_basename(image->name);
    if (abi == ABI_0_21)
        return fail("%s was compiled by TVM 0.21, whose module format rpcstack does not run; use "
                    "0.20 or older, or 0.22 or newer",
                    name);
    if (library_embeds_modules(image) &&
        (abi == ABI_LEGACY) != (get_client_generation() == GENERATION_OLD))
        return fail("%s embeds GPU code or a whole model of TVM %s, which only a client of that "
                    "generation can use",
                    name, abi == ABI_LEGACY ? "0.20 or older" : "0.22 or later");
    if (library_embeds_modules(image))
        return fail("%s from %s embeds GPU code or a whole model, but rpcstack's built-in runtime "
                    "runs only CPU kernels; %s",
                    name, describe_client(), get_runtime_advice());
    if (image->handle && dlsym(image->handle, "TVMFFIFunctionGetGlobal"))
        return fail("%s is linked with TVM's own libraries; %s", name, get_runtime_advice());
    return 0;
}

struct module *library_create_module(struct image *image)
{
    enum library_abi abi = library_detect_abi(image);
    struct library *library = library_new(image, "");
    if (check_runnable(image, abi) < 0) {
        object_release(library);
        return nullptr;
    }
    library->is_legacy = abi == ABI_LEGACY;
    library->context = image_find_symbol(image, library->is_legacy ? "__tvm_module_ctx"
                                                                   : "__tvm_ffi__library_ctx");
    if (library->context)
        *library->context = library;
    return &library->module;
}

bool library_has_system_symbols()
{
    return system_symbols;
}

int library_register_system_symbol(const char *name, void *address, bool is_legacy)
{
    struct system_symbol *symbol = NEW(struct system_symbol);
    *symbol = (struct system_symbol){copy_string(name), address, is_legacy, system_symbols};
    system_symbols = symbol;
    return 0;
}

struct module *library_create_system_module(const char *prefix)
{
    return &library_new(nullptr, prefix)->module;
}

int library_find_function(void *module, const char *name, void **function)
{
    static struct reference_list *cached_functions; /* kernels never release these */
    struct value found = {};
    if (module && find_in_imports(module, name, &found) < 0)
        return -1;
    *function = found.type ? found.function : find_global_function(name);
    if (!*function)
        return fail("the kernel calls the function '%s', which the built-in runtime lacks; %s",
                    name, get_runtime_advice());
    append_reference(&cached_functions, *function);
    return 0;
}
