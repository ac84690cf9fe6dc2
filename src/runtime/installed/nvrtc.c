/* Finds NVRTC and CUDA's headers when they are first needed, and runs it. */
#include "runtime/installed/nvrtc.h"

#include "base/error.h"
#include "base/strings.h"
#include "os/symbols.h"
#include "runtime/installed/cache.h"

#include <dlfcn.h>
#include <jansson.h>

#define REGISTER_USAGE "--ptxas-options=--register-usage-level="

#define NVRTC_FUNCTIONS(X)                                                                         \
    X(Version, (int *, int *))                                                                     \
    X(CreateProgram, (void **, const char *, const char *, int, const char **, const char **))     \
    X(CompileProgram, (void *, int, char *const *))                                                \
    X(GetProgramLogSize, (void *, size_t *))                                                       \
    X(GetProgramLog, (void *, char *))                                                             \
    X(GetCUBINSize, (void *, size_t *))                                                            \
    X(GetCUBIN, (void *, char *))                                                                  \
    X(DestroyProgram, (void **))

#define MEMBER(name, parameters) int(*name) parameters; // NOLINT(bugprone-macro-parentheses)
#define BIND(name, parameters)                                                                     \
    if (!(nvrtc.name = dlsym(library, "nvrtc" #name)))                                             \
        return fail("%s", dlerror());

static struct {
    NVRTC_FUNCTIONS(MEMBER)
} nvrtc;

/* The definitions that generated code expects from host headers, which NVRTC lacks. */
static const char preamble[] =
    "typedef signed char int8_t; typedef unsigned char uint8_t;\n"
    "typedef short int16_t; typedef unsigned short uint16_t;\n"
    "typedef int int32_t; typedef unsigned uint32_t;\n"
    "typedef long long int64_t; typedef unsigned long long uint64_t;\n"
    "typedef struct alignas(64) CUtensorMap_st { uint64_t opaque[16]; } CUtensorMap;\n"
    "#define __cuda_cuda_h__\n"
    "#define __asm__ asm\n"
    "#define __volatile__ volatile\n"
    "#define INFINITY __int_as_float(0x7f800000)\n"
    "#line 1\n";

/* Each directory has `lib` or `lib64`, and `include`. */
static struct strings list_toolkits(const char *tvm_directory)
{
    static const char *const wheels[] = {"cu13", "cuda_nvrtc", "cuda_runtime", "cuda_cccl"};
    struct strings found =
        split_string(getenv("CUDA_PATH") ? getenv("CUDA_PATH") : getenv("CUDA_HOME"), ":");
    for (size_t i = 0; i < COUNT(wheels); i++) {
        AUTO_FREE char *wheel = format_string("%s/../../nvidia/%s", tvm_directory, wheels[i]);
        strings_add(&found, wheel);
    }
    strings_add(&found, "/usr/local/cuda");
    return found;
}

static void *open_in_toolkit(const char *toolkit, const char *directory)
{
    static const char *const names[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"};
    void *library = nullptr;
    for (size_t i = 0; i < COUNT(names) && !library; i++) {
        AUTO_FREE char *path = format_string("%s%s%s", toolkit, directory, names[i]);
        library = dlopen(path, RTLD_NOW);
    }
    return library;
}

static int open_nvrtc(const struct strings *toolkits)
{
    if (nvrtc.DestroyProgram)
        return 0;
    void *library = open_in_toolkit("", "");
    for (size_t i = 0; i < 2 * toolkits->count && !library; i++)
        library = open_in_toolkit(toolkits->items[i / 2], i % 2 ? "/lib/" : "/lib64/");
    if (!library)
        return fail(
            "the module holds CUDA source, but this server finds no libnvrtc to compile it; "
            "install CUDA's NVRTC, and if it is in a nonstandard directory, give the server "
            "--env CUDA_PATH=DIR");
    NVRTC_FUNCTIONS(BIND)
    return 0;
}

static void add_headers(struct strings *options, const char *toolkit)
{
    static const char *const directories[] = {"include", "include/cccl"};
    for (size_t i = 0; i < COUNT(directories); i++) {
        AUTO_FREE char *option = format_string("-I%s/%s", toolkit, directories[i]);
        if (access(option + 2, F_OK) == 0)
            strings_add(options, option);
    }
}

static void add_include_options(struct strings *options, const struct strings *toolkits)
{
    AUTO_FREE char *library = realpath(find_mapped_file(nvrtc.Version), nullptr);
    AUTO_FREE char *directory = library ? get_dirname(library) : nullptr;
    AUTO_FREE char *toolkit = directory ? get_dirname(directory) : nullptr;
    if (toolkit)
        add_headers(options, toolkit);
    for (size_t i = 0; i < toolkits->count; i++)
        add_headers(options, toolkits->items[i]);
    add_headers(options, "/usr");
}

/* Splits a variable as Python's shlex.split() does, and adds each word with a prefix. */
static int add_environment_options(struct strings *options, const char *variable,
                                   const char *prefix)
{
    const char *text = getenv(variable);
    AUTO_FREE char *word = copy_string(text ? text : "");
    while (text && *(text += strspn(text, " \t\r\n"))) {
        char *end = word, quote = '\0';
        for (; *text && (quote || !strchr(" \t\r\n", *text)); text++) {
            if (*text == '\\' && text[1] && (!quote || (quote == '"' && strchr("\"\\", text[1]))))
                *end++ = *++text;
            else if (quote ? *text == quote : *text == '"' || *text == '\'')
                quote = quote ? '\0' : *text;
            else
                *end++ = *text;
        }
        if (quote)
            return fail("the server's %s has an unclosed %c", variable, quote);
        AUTO_FREE char *option = format_string("%s%.*s", prefix, (int)(end - word), word);
        strings_add(options, option);
    }
    return 0;
}

/* TVM up to 0.27 takes its options from the environment. */
static int add_tvm_options(struct strings *options)
{
    const char *level = getenv("TVM_CUDA_PTXAS_REG_LEVEL");
    AUTO_FREE char *register_usage = format_string(REGISTER_USAGE "%s", level ? level : "10");
    strings_add(options, "--use_fast_math");
    strings_add(options, register_usage);
    if (add_environment_options(options, "TVM_CUDA_PTXAS_EXTRA_OPTS", "--ptxas-options=") < 0)
        return -1;
    return add_environment_options(options, "TVM_CUDA_NVRTC_EXTRA_OPTS", "");
}

static int add_listed_options(struct strings *options, const json_t *list, const char *prefix,
                              const char *default_option)
{
    if (!list)
        strings_add(options, default_option);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *word = json_string_value(json_array_get(list, i));
        if (!word)
            return fail("option %zu in the module's backend_config is not a string", i);
        AUTO_FREE char *option = format_string("%s%s", prefix, word);
        strings_add(options, option);
    }
    return 0;
}

/* tvm_tirx stores its options in the module, and ignores the environment. */
static int add_tirx_options(struct strings *options, const char *config_text)
{
    json_auto_t *config = json_loads(config_text, 0, nullptr);
    json_t *nvrtc_options = nullptr, *ptxas_options = nullptr;
    const char *compiler = "nvrtc";
    if (json_unpack(config, "{s?{s?s s?o s?o}}", "cuda", "compiler", &compiler, "nvrtc",
                    &nvrtc_options, "ptxas", &ptxas_options) < 0)
        return fail("the module's backend_config is invalid: %.200s", config_text);
    if (!string_equal(compiler, "nvrtc"))
        return fail("the module's backend_config selects the compiler %s, but this server has only "
                    "nvrtc; select that, or compile on the client",
                    compiler);
    if (add_listed_options(options, nvrtc_options, "", "--use_fast_math") < 0)
        return -1;
    return add_listed_options(options, ptxas_options, "--ptxas-options=", REGISTER_USAGE "10");
}

/* The options that affect results and speed are TVM's, so that both compile the same kernel. */
static int add_compile_options(struct strings *options, const char *config, const char *gpu_version)
{
    char *dot;
    long major = strtol(gpu_version, &dot, 10), minor = *dot ? strtol(dot + 1, nullptr, 10) : 0;
    AUTO_FREE char *architecture =
        format_string("--gpu-architecture=sm_%ld%ld%s", major, minor, major >= 9 ? "a" : "");
    const char *defaults[] = {
        architecture, "-default-device", "--device-int128",
        "-D__NV_SILENCE_DEPRECATION_BEGIN=", "-D__NV_SILENCE_DEPRECATION_END="};
    for (size_t i = 0; i < COUNT(defaults); i++)
        strings_add(options, defaults[i]);
    return config ? add_tirx_options(options, config) : add_tvm_options(options);
}

static int get_compiled_code(void *program, bool is_compiled, struct value *cubin)
{
    size_t size = 0;
    if (is_compiled && nvrtc.GetCUBINSize(program, &size) == 0 && size > 0)
        return return_blob(cubin, TYPE_BYTES, nullptr, size) < 0 ? -1
               : nvrtc.GetCUBIN(program, cubin->blob->data)      ? fail("nvrtcGetCUBIN failed")
                                                                 : 0;
    nvrtc.GetProgramLogSize(program, &size);
    AUTO_FREE char *log = check_allocation(calloc(1, size + 1));
    nvrtc.GetProgramLog(program, log);
    return fail("NVRTC could not compile the module:\n%s", log);
}

/* Every input that the compiled code depends on. */
static char *make_cache_key(const char *text, const struct strings *options)
{
    int major = 0, minor = 0;
    nvrtc.Version(&major, &minor);
    AUTO_FREE char *flags = join_strings(options, "\n");
    return format_string("NVRTC %d.%d %s\n%s", major, minor, flags, text);
}

int nvrtc_compile(const char *source, const char *config, const char *gpu_version,
                  const char *tvm_directory, struct value *cubin)
{
    AUTO_STRINGS toolkits = list_toolkits(tvm_directory);
    if (open_nvrtc(&toolkits) < 0)
        return -1;
    AUTO_STRINGS options = {};
    if (add_compile_options(&options, config, gpu_version) < 0)
        return -1;
    add_include_options(&options, &toolkits);
    AUTO_FREE char *text = format_string("%s%s", preamble, source);
    AUTO_FREE char *key = make_cache_key(text, &options);
    if (cache_find_entry(key, cubin))
        return 0;
    void *program;
    if (nvrtc.CreateProgram(&program, text, "kernels.cu", 0, nullptr, nullptr) != 0)
        return fail("nvrtcCreateProgram failed");
    int status = get_compiled_code(
        program, nvrtc.CompileProgram(program, (int)options.count, options.items) == 0, cubin);
    nvrtc.DestroyProgram(&program);
    if (status == 0)
        cache_store_entry(key, cubin->blob);
    return status;
}
