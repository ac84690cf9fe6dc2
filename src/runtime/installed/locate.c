/* Searches the usual installation directories for TVM's libraries. */
#include "runtime/installed/locate.h"

#include "base/error.h"
#include "base/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>

/* After 0.27, TVM's package has no runtime of its own, and uses that of tvm_tirx. */
#define PACKAGE_DIRECTORIES "tvm/lib tvm tvm_tirx/lib"

static char *find_file(const char *directory, const char *file)
{
    AUTO_FREE char *path = format_string("%s/%s", directory, file);
    return access(path, F_OK) == 0 ? copy_string(path) : nullptr;
}

char *locate_ffi_library(const char *directory)
{
    /* A source build from 0.25, an earlier one, and a wheel. */
    static const char *const candidates[] = {"libtvm_ffi.so", "lib/libtvm_ffi.so",
                                             "../../tvm_ffi/lib/libtvm_ffi.so"};
    char *found = nullptr;
    for (size_t i = 0; i < COUNT(candidates) && !found; i++)
        found = find_file(directory, candidates[i]);
    return found;
}

/* Wheels of 0.20 and older contain only the full library. */
char *locate_runtime_library(const char *directory)
{
    char *library = find_file(directory, "libtvm_runtime.so");
    return library ? library : find_file(directory, "libtvm.so");
}

static int is_back_end(const struct dirent *file)
{
    return skip_prefix(file->d_name, "libtvm_runtime_") && ends_with(file->d_name, ".so");
}

static void add_back_ends(struct strings *paths, const char *directory)
{
    AUTO_FREE struct dirent **files = nullptr;
    int count = scandir(directory, &files, is_back_end, alphasort);
    for (int i = 0; i < count; i++) {
        AUTO_FREE char *path = format_string("%s/%s", directory, files[i]->d_name);
        strings_add(paths, path);
        free(files[i]);
    }
}

struct strings locate_back_ends(const char *directory)
{
    struct strings paths = {};
    add_back_ends(&paths, directory);
    /* Beside tvm_tirx, a TVM with no runtime of its own adds the Relax VM and device timers. */
    AUTO_FREE char *sibling = format_string("%s/../../tvm/lib", directory);
    AUTO_FREE char *sibling_runtime = locate_runtime_library(sibling);
    if (!sibling_runtime)
        add_back_ends(&paths, sibling);
    return paths;
}

static char *search_directory(const char *directory)
{
    AUTO_FREE char *library = locate_runtime_library(directory);
    return library ? realpath(directory, nullptr) : nullptr;
}

/* The first result of `search` among the paths that match `patterns` under `root`. */
static char *search_matches(const char *root, const char *patterns, char *(*search)(const char *))
{
    /* Escape glob characters in `root`, which is a literal path. */
    AUTO_FREE char *escaped = check_allocation(calloc(2, strlen(root) + 1));
    for (char *end = escaped; *root; root++) {
        if (strchr("*?[\\", *root))
            *end++ = '\\';
        *end++ = *root;
    }
    AUTO_STRINGS candidates = split_string(patterns, " ");
    char *found = nullptr;
    for (size_t index = 0; index < candidates.count && !found; index++) {
        AUTO_FREE char *pattern = format_string("%s/%s", escaped, candidates.items[index]);
        glob_t matches = {};
        glob(pattern, 0, nullptr, &matches);
        for (size_t i = 0; i < matches.gl_pathc && !found; i++)
            found = search(matches.gl_pathv[i]);
        globfree(&matches);
    }
    return found;
}

static char *search_ffi_directory(const char *directory)
{
    AUTO_FREE char *library = find_file(directory, "libtvm_ffi.so");
    return library ? realpath(directory, nullptr) : nullptr;
}

/* The last resort, since tvm-ffi without a runtime runs only CPU kernels. */
static char *search_ffi_alone(const char *root)
{
    return search_matches(root, ". tvm_ffi/lib", search_ffi_directory);
}

static char *search_source_tree(const char *root)
{
    return search_matches(root, "build/lib build lib", search_directory);
}

/* A directory in Python's import path, which may be the `python` directory of a source tree. */
static char *search_import_path(const char *directory)
{
    char *found = search_matches(directory, PACKAGE_DIRECTORIES, search_directory);
    return found ? found : search_matches(directory, "tvm/../..", search_source_tree);
}

/* An editable install records its source directory as a path, or as a file URL in JSON. */
static char *search_editable(const char *record_path)
{
    AUTO_FREE char *text = read_file(record_path, &(size_t){0});
    if (!text)
        return nullptr;
    json_auto_t *origin = json_loads(text, 0, nullptr);
    const char *url = "";
    json_unpack(origin, "{ss}", "url", &url);
    const char *rest = skip_prefix(url, "file://");
    char *end = text;
    for (; rest && *rest; rest++) {
        bool is_escape = rest[0] == '%' && rest[1] && rest[2];
        *end++ = is_escape ? (char)strtol((char[]){rest[1], rest[2], 0}, nullptr, 16) : *rest;
        rest += is_escape ? 2 : 0;
    }
    end[rest ? 0 : strcspn(text, "\r\n")] = '\0';
    return *text == '/' ? search_matches(text, ". python", search_import_path) : nullptr;
}

static char *search_packages(const char *directory)
{
    char *found = search_matches(directory, PACKAGE_DIRECTORIES, search_directory);
    return found ? found
                 : search_matches(directory, "*tvm*.dist-info/direct_url.json *tvm*.egg-link",
                                  search_editable);
}

/* `python` is a directory name such as python3.11, or a glob pattern. */
static char *search_prefix(const char *prefix, const char *python)
{
    AUTO_FREE char *candidates =
        format_string("lib*/%s/*-packages local/lib*/%s/*-packages", python, python);
    return search_matches(prefix, candidates, search_packages);
}

static char *search_environment(const char *root)
{
    char *found = search_prefix(root, "python3*");
    return found ? found : search_matches(root, "lib", search_directory);
}

static char *find_program(const char *name)
{
    if (strchr(name, '/'))
        return copy_string(name);
    AUTO_STRINGS directories = split_string(getenv("PATH"), ":");
    char *found = nullptr;
    for (size_t i = 0; i < directories.count && !found; i++)
        found = find_file(directories.items[i], name);
    return found;
}

/* The program that a script's first line names, or nullptr. */
static char *read_interpreter(const char *path)
{
    char line[512] = "";
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (read(file, line, sizeof line - 1) < 2 || !skip_prefix(line, "#!"))
        return nullptr;
    line[strcspn(line, "\r\n")] = '\0';
    AUTO_STRINGS words = split_string(line + 2, " \t");
    size_t index = words.count > 1 && string_equal(get_basename(words.items[0]), "env");
    return words.count ? find_program(words.items[index]) : nullptr;
}

/*
 * A virtual environment is identified by the interpreter's path, not by its symbolic link's target.
 */
static char *search_python_of(const char *program)
{
    AUTO_FREE char *path = find_program(program);
    AUTO_FREE char *interpreter = path ? read_interpreter(path) : nullptr;
    const char *python =
        interpreter && skip_prefix(get_basename(interpreter), "python") ? interpreter : path;
    AUTO_FREE char *real_path = python ? realpath(python, nullptr) : nullptr;
    if (!real_path)
        return nullptr;
    AUTO_FREE char *directory = get_dirname(python), *prefix = format_string("%s/..", directory);
    AUTO_FREE char *venv = find_file(prefix, "pyvenv.cfg"),
                   *conda = find_file(prefix, "conda-meta");
    if (venv || conda)
        return search_environment(prefix);
    if (!skip_prefix(get_basename(real_path), "python3."))
        return nullptr;
    AUTO_FREE char *user_prefix = format_string("%s/.local", getenv("HOME") ? getenv("HOME") : "");
    char *found = search_prefix(user_prefix, get_basename(real_path));
    return found ? found : search_prefix(prefix, get_basename(real_path));
}

static char *search_automatically(const char *program, char **origin)
{
    static const struct {
        const char *name;
        char *(*search)(const char *root);
    } variables[] = {{"TVM_LIBRARY_PATH", search_directory},
                     {"TVM_HOME", search_source_tree},
                     {"PYTHONPATH", search_import_path},
                     {"VIRTUAL_ENV", search_environment},
                     {"CONDA_PREFIX", search_environment}};
    static const char *const pythons[] = {"python", "python3"};
    char *found = program ? search_python_of(program) : nullptr;
    if (found)
        *origin = format_string("beside %s", program);
    for (size_t i = 0; i < COUNT(variables) && !found; i++) {
        AUTO_STRINGS roots = split_string(getenv(variables[i].name), ":");
        for (size_t j = 0; j < roots.count && !found; j++)
            if ((found = variables[i].search(roots.items[j])))
                *origin = format_string("through %s", variables[i].name);
    }
    for (size_t i = 0; i < COUNT(pythons) && !found; i++)
        if ((found = search_python_of(pythons[i])))
            *origin = format_string("beside the %s on PATH", pythons[i]);
    AUTO_STRINGS roots = split_string(getenv("TVM_LIBRARY_PATH"), ":");
    for (size_t i = 0; i < roots.count && !found; i++)
        if ((found = search_ffi_alone(roots.items[i])))
            *origin = copy_string("through TVM_LIBRARY_PATH");
    return found;
}

static char *search_path(const char *path)
{
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode)) {
        char *found =
            search_matches(path, ". tvm/lib tvm_tirx/lib",
                           search_directory); /* pip install --target makes the last two */
        found = found ? found : search_source_tree(path);
        found = found ? found : search_environment(path);
        return found ? found : search_ffi_alone(path);
    }
    if (!skip_prefix(get_basename(path), "libtvm"))
        return search_python_of(path);
    AUTO_FREE char *directory = get_dirname(path);
    return search_directory(directory);
}

bool runtime_is_automatic(const char *choice)
{
    return strcasecmp(choice, "auto") == 0 || skip_prefix(choice, "auto:");
}

static int add_choice(const char *choice, struct installations *found)
{
    bool is_automatic = runtime_is_automatic(choice);
    if (strcasecmp(choice, "builtin") == 0)
        return 0;
    AUTO_FREE char *directory =
        is_automatic ? search_automatically(skip_prefix(choice, "auto:"), &found->origin)
                     : search_path(choice);
    if (!directory)
        return is_automatic
                   ? 0
                   : fail("runtime: %s holds no libtvm_runtime.so; name a directory that does, "
                          "a virtual environment or a Python that has TVM, or a source "
                          "tree that is built, or use --runtime builtin",
                          choice);
    AUTO_FREE char *ffi = locate_ffi_library(directory);
    char **entry = &found->directories[ffi ? GENERATION_CURRENT : GENERATION_OLD];
    if (*entry && !string_equal(*entry, directory))
        return fail("runtime: %s and %s are both for TVM %s; give one for each generation", *entry,
                    directory, ffi ? "0.22 or later" : "0.20 or older");
    if (!*entry)
        *entry = copy_string(directory);
    return 0;
}

int runtime_locate(const char *choices, struct installations *found)
{
    AUTO_STRINGS lines = split_string(choices, "\n");
    installations_clear(found);
    size_t automatic_count = 0;
    for (size_t i = 0; i < lines.count; i++) {
        bool is_repeated = runtime_is_automatic(lines.items[i]) && automatic_count++;
        if (!is_repeated && add_choice(lines.items[i], found) < 0)
            return -1;
    }
    return 0;
}

char *installations_describe(const struct installations *installations)
{
    const char *current = installations->directories[GENERATION_CURRENT],
               *old = installations->directories[GENERATION_OLD];
    AUTO_FREE char *name = current && old ? format_string("%s and %s", current, old)
                                          : copy_string(current ? current
                                                        : old   ? old
                                                                : "builtin");
    return escape_text(name);
}

void installations_clear(struct installations *installations)
{
    for (size_t i = 0; i < GENERATIONS; i++)
        free(installations->directories[i]);
    free(installations->origin);
    *installations = (struct installations){};
}
