/* Searches for TVM's libraries, checks that they load, and logs which are used. */
#include "slot/runtimes.h"

#include "base/error.h"
#include "base/log.h"
#include "runtime/builtin/linking.h"
#include "runtime/installed/selection.h"

constexpr double SEARCH_INTERVAL_SECONDS = 1;

static struct {
    const struct settings *settings;
    struct installations found;
    bool keeps_searching; /* --runtime is auto, and nothing has been found */
    double last_search_time;
} runtimes;

static bool has_installed_runtime()
{
    return runtimes.found.directories[GENERATION_CURRENT] ||
           runtimes.found.directories[GENERATION_OLD];
}

static void log_runtimes()
{
    AUTO_FREE char *name = installations_describe(&runtimes.found);
    const char *origin = runtimes.found.origin;
    log_info("runtime: %s%s%s", name, origin ? ", found " : "",
             origin                     ? origin
             : runtimes.keeps_searching ? ", since no TVM was found"
                                        : "");
}

static int search_runtimes()
{
    const struct settings *settings = runtimes.settings;
    bool is_automatic = runtime_is_automatic(settings->runtime) && !strchr(settings->runtime, '\n');
    runtimes.last_search_time = get_monotonic_seconds();
    if (is_automatic && static_libc_symbols)
        return 0;
    if (runtime_locate(settings->runtime, &runtimes.found) < 0)
        return -1;
    runtimes.keeps_searching = is_automatic && !has_installed_runtime();
    if (settings->cpus &&
        has_installed_runtime()) /* TVM's pool would pin itself to the host's first cores */
        setenv("TVM_BIND_THREADS", "0", false);
    /* Check a discovered runtime even with --no-fork, so that a broken one cannot stop the server.
     */
    if ((settings->no_fork && !is_automatic) || runtimes_configure(&runtimes.found) == 0)
        return 0;
    if (!is_automatic)
        return -1;
    log_warning("%s", get_error_message());
    installations_clear(&runtimes.found);
    return runtimes_configure(&runtimes.found);
}

const struct installations *slot_runtimes_open(const struct settings *settings)
{
    runtimes.settings = settings;
    if (search_runtimes() < 0)
        return nullptr;
    log_runtimes();
    return &runtimes.found;
}

void slot_runtimes_refresh()
{
    if (runtimes.keeps_searching &&
        get_monotonic_seconds() - runtimes.last_search_time > SEARCH_INTERVAL_SECONDS &&
        search_runtimes() == 0 && has_installed_runtime())
        log_runtimes();
}
