/* Maps a board's architecture to agents, and locates their files. */
#include "board/host/agent_files.h"

#include "base/digest.h"
#include "base/error.h"
#include "os/process.h"
#include "os/state_directory.h"

/* Beside the program in a build or a wheel, and otherwise where `make install` puts them. */
static char *get_agent_directory()
{
    const char *configured = getenv("RPCSTACK_BOARDS");
    if (configured && *configured)
        return copy_string(configured);
    char program[KIB(4)] = "";
    if (readlink(executable_path, program, sizeof program - 1) > 0)
        program[get_basename(program) - program] = '\0';
    AUTO_FREE char *installed = format_string("%s../libexec/rpcstack", program);
    AUTO_FREE char *adjacent = format_string("%sboards", program);
    return copy_string(access(adjacent, F_OK) < 0 && access(installed, F_OK) == 0 ? installed
                                                                                  : adjacent);
}

char *agent_files_get_path(const char *name)
{
    AUTO_FREE char *directory = get_agent_directory();
    return format_string("%s/%s", directory, name);
}

static const char *get_architecture(const struct strings *machine_words)
{
    const char *machine = machine_words->count ? machine_words->items[0] : "";
    bool is_arm64 = string_equal(machine, "aarch64") || string_equal(machine, "arm64");
    /* A 32-bit user space on a 64-bit Linux, common on a Raspberry Pi, runs 32-bit code. */
    if (is_arm64 && strings_contain(machine_words, "armhf") &&
        !strings_contain(machine_words, "aarch64-gnu"))
        return "armv7";
    if (skip_prefix(machine, "armv7") || skip_prefix(machine, "armv8"))
        return "armv7";
    return is_arm64                                                              ? "aarch64"
           : string_equal(machine, "x86_64") || string_equal(machine, "riscv64") ? machine
                                                                                 : nullptr;
}

/* Agents that are compiled on first use are cached under the digest of their sources. */
static char *get_build_directory(const char *sources_path)
{
    struct digest digest;
    if (digest_compute_file(sources_path, &digest, &(uint64_t){0}) < 0)
        return fail_null("cannot read %s: %m", sources_path);
    AUTO_FREE char *cache = get_cache_directory();
    return cache ? format_string("%s/agents/%s", cache, digest.text) : nullptr;
}

int agent_files_find(const char *machine, struct agent_files *files)
{
    AUTO_STRINGS words = split_string(machine, " ");
    const char *architecture = get_architecture(&words);
    if (!architecture)
        return fail(
            "there is no agent for the board's architecture, '%.40s'; there are agents for x86_64, "
            "aarch64, armv7 and riscv64",
            words.count ? words.items[0] : "");
    AUTO_FREE char *sources_path = agent_files_get_path("sources.tar.gz");
    bool has_sources = access(sources_path, F_OK) == 0;
    AUTO_FREE char *directory =
        has_sources ? get_build_directory(sources_path) : get_agent_directory();
    if (!directory)
        return -1;
    for (int is_static = 0; is_static < 2 && !files->missing_path; is_static++) {
        AUTO_FREE char *kind = format_string("%s-%s", architecture, is_static ? "static" : "gnu");
        if (!is_static && !strings_contain(&words, kind))
            continue;
        AUTO_FREE char *path = format_string("%s/agent-%s", directory, kind);
        struct digest digest;
        if (digest_compute_file(path, &digest, &(uint64_t){0}) == 0) {
            AUTO_FREE char *name = format_string("agent-%s-%s", kind, digest.text);
            strings_add(&files->names, name);
            strings_add(&files->paths, path);
        } else if (has_sources && access(path, F_OK) < 0) {
            files->missing_path = copy_string(path);
        }
    }
    return files->names.count ? 0
                              : fail("the agent for %s is missing from %s%s", architecture,
                                     directory, has_sources ? "" : "; build it with `make boards`");
}

void agent_files_clear(struct agent_files *files)
{
    strings_clear(&files->names);
    strings_clear(&files->paths);
    free(files->missing_path);
    files->missing_path = nullptr;
}
