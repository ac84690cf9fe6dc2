/* Describes each setting, and parses its text into its field. */
#include "config/setting_table.h"

#include "base/error.h"
#include "base/strings.h"
#include "base/text.h"
#include "config/lists.h"
#include "net/admission.h"
#include "os/cpus.h"

#include <ctype.h>

enum { KEY_MAX = 200, NAME_LENGTH_MAX = 64 };

static bool is_among(const char *text, const char *choices)
{
    AUTO_STRINGS words = split_string(choices, "|");
    for (size_t i = 0; i < words.count; i++)
        if (strcasecmp(text, words.items[i]) == 0)
            return true;
    return false;
}

static int parse_switch(const struct setting *, const char *text, void *field)
{
    *(bool *)field = is_among(text, "true|yes|on|1");
    if (!*(bool *)field && !is_among(text, "false|no|off|0"))
        return fail("'%s' is neither true nor false", text);
    return 0;
}

/* Parses as Python's int() does, so 9_090 and a space at either end are allowed. */
static int parse_bounded_integer(const struct setting *setting, const char *text, void *field)
{
    AUTO_FREE char *digits = copy_string(text);
    char *end = digits;
    for (const char *cursor = text; cursor[strspn(cursor, " \t\r\n")]; cursor++)
        if (*cursor != '_' || cursor == text || !isdigit((unsigned char)cursor[1]))
            *end++ = *cursor;
    *end = '\0';
    return parse_integer(digits, setting->minimum, setting->maximum, field);
}

static int parse_duration(const struct setting *, const char *text, void *field)
{
    return parse_seconds(text, field);
}

static int parse_size(const struct setting *, const char *text, void *field)
{
    static const char *const units[] = {"", "K|KiB", "M|MiB", "G|GiB", "T|TiB"};
    char *unit;
    double number = strtod(text, &unit);
    unit += strspn(unit, " ");
    for (size_t i = 0; i < COUNT(units); i++) {
        double bytes = number * (double)(1LL << 10 * i);
        if ((i ? is_among(unit, units[i]) : !*unit) && bytes >= 1 && bytes < 1e18) {
            *(long long *)field = (long long)bytes;
            return 0;
        }
    }
    return fail("'%s' is not a size such as 512M or 8G", text);
}

/* A duration that must be positive. */
static int parse_timeout(const struct setting *setting, const char *text, void *field)
{
    if (parse_duration(setting, text, field) < 0 || *(double *)field < 0.001)
        return fail("'%s' is not a number of seconds above 0", text);
    return 0;
}

/* An empty value unsets it, as with TVM's own flags. */
static int parse_text(const struct setting *, const char *text, void *field)
{
    *(const char **)field = *text ? text : nullptr;
    return 0;
}

static int parse_choice(const struct setting *setting, const char *text, void *field)
{
    if (!is_among(text, setting->placeholder))
        return fail("'%s' is not one of %s", text, setting->placeholder);
    return parse_text(setting, text, field);
}

static int parse_endpoint(const struct setting *, const char *text, void *field)
{
    return *text ? endpoint_parse(text, field) : 0;
}

static int parse_host(const struct setting *setting, const char *text, void *field)
{
    if (parse_endpoint(setting, text, field) < 0 || ((struct endpoint *)field)->port)
        return fail("'%s' is not a host name or address", text);
    return 0;
}

static int parse_host_and_port(const struct setting *setting, const char *text, void *field)
{
    if (parse_endpoint(setting, text, field) < 0)
        return -1;
    struct endpoint *endpoint = field;
    const char *colon = strrchr(text, ':');
    if (!endpoint->port && colon) { /* TVM takes an IPv6 address without its brackets */
        AUTO_FREE char *host = format_string("%.*s", (int)(colon - text), text);
        AUTO_FREE char *bracketed = format_string("[%s]%s", host, colon);
        if (inet_pton(AF_INET6, host, &(struct in6_addr){}) == 1)
            endpoint_parse(bracketed, endpoint);
    }
    if (*text && !endpoint->port)
        return fail("'%s' lacks a port: write HOST:PORT or [IPV6]:PORT", text);
    return 0;
}

static int parse_key(const struct setting *, const char *text, void *field)
{
    AUTO_FREE char *escaped = escape_text(text);
    if (strlen(text) > KEY_MAX)
        return fail("a key has at most %d bytes", KEY_MAX);
    if (strchr(text, ' ') || !string_equal(escaped, text))
        return fail("'%s' has a space or a character that cannot be printed", text);
    *(const char **)field = text;
    return 0;
}

static int parse_name(const struct setting *setting, const char *text, void *field)
{
    if (strlen(text) > NAME_LENGTH_MAX || strchr(text, '/'))
        return fail("a name has at most %d bytes, and no '/'", NAME_LENGTH_MAX);
    return parse_key(setting, text, field);
}

static int parse_admission(const struct setting *, const char *text, void *field)
{
    struct admission admission;
    if (admission_parse(text, &admission) < 0)
        return -1;
    admission_clear(&admission);
    *(const char **)field = text; /* an empty list is stricter than an unset one */
    return 0;
}

static int parse_cpus(const struct setting *setting, const char *text, void *field)
{
    struct cpus cpus;
    bool is_list =
        *text && strcasecmp(text, SHARED_CPUS) != 0 && !skip_prefix(text, CPU_SHARE_PREFIX);
    return is_list && cpus_parse(text, &cpus) < 0 ? -1 : parse_text(setting, text, field);
}

static int parse_environment(const struct setting *setting, const char *text, void *field)
{
    AUTO_STRINGS variables = {};
    return parse_assignments(text, &variables) < 0 ? -1 : parse_text(setting, text, field);
}

#define FIELD(member) offsetof(struct settings, member)
#define FOR_LISTENERS (FOR_TRACKER | FOR_SERVER | FOR_PROXY | FOR_VARS | FOR_WEB)
#define FOR_PROCESSES (FOR_SUPERVISOR | FOR_LISTENERS)

// clang-format off
const struct setting setting_table[] = {
    {"config", "FILE", parse_text, FIELD(config), FOR_READING,
     "read settings from a file; flags override it"},
    {"host", "ADDR", parse_host, FIELD(host), FOR_LISTENERS | FOR_CLIENT,
     "the address; loopback by default"},
    {"port", "N", parse_bounded_integer, FIELD(port), FOR_LISTENERS | FOR_CLIENT,
     "the first port to try; 0 lets the kernel choose", .maximum = 65535},
    {"port-end", "N", parse_bounded_integer, FIELD(port_end), FOR_LISTENERS,
     "the exclusive end of the ports to try", .minimum = 1, .maximum = INT32_MAX},
    {"allow", "LIST", parse_admission, FIELD(allow), FOR_LISTENERS,
     "admit networks, private, user:NAME, group:NAME", .separator = ","},
    {"keep-alive", "SECONDS", parse_duration, FIELD(keep_alive), FOR_LISTENERS,
     "drop a peer that is unreachable for this long", "30"},
    {"tracker", "HOST:PORT", parse_host_and_port, FIELD(tracker), FOR_SERVER | FOR_PROXY | FOR_DOCTOR | FOR_EXEC,
     "an existing tracker"},
    {"key", "KEY", parse_key, FIELD(key), FOR_SERVER | FOR_DOCTOR | FOR_EXEC,
     "the name under which clients ask for the device"},
    {"slots", "N", parse_bounded_integer, FIELD(slots), FOR_SERVER,
     "how many servers to start", "1", .maximum = 1024},
    {"custom-addr", "HOST[:PORT]", parse_endpoint, FIELD(custom_addr), FOR_SERVER | FOR_PROXY,
     "the address to give clients, behind NAT or a tunnel"},
    {"through-proxy", nullptr, parse_switch, FIELD(through_proxy), FOR_SERVER,
     "connect to the proxy at --host and --port; do not listen"},
    {"via", "COMMAND", parse_text, FIELD(via), FOR_SERVER,
     "run sessions on the board whose shell this reaches"},
    {"ssh", "DESTINATION", parse_text, FIELD(ssh), FOR_SERVER,
     "run sessions on a board, through ssh"},
    {"adb", "SERIAL", parse_text, FIELD(adb), FOR_SERVER,
     "run sessions on a phone, through adb"},
    {"runtime", "auto|builtin|PATH", parse_text, FIELD(runtime), FOR_SERVER,
     "what runs kernels; PATH locates TVM's libraries", "auto", .separator = "\n"},
    {"work-dir", "DIR", parse_text, FIELD(work_dir), FOR_SERVER,
     "where sessions keep their files; TMPDIR by default"},
    {"data-dir", "DIR", parse_text, FIELD(data_dir), FOR_SERVER,
     "a directory where uploads persist"},
    {"keep", "DIR", parse_text, FIELD(keep), FOR_SERVER,
     "keep the files of sessions that crashed in this directory"},
    {"keep-all", nullptr, parse_switch, FIELD(keep_all), FOR_SERVER,
     "keep the files of every session there"},
    {"load-library", "FILE[:FILE...]", parse_text, FIELD(load_library), FOR_SERVER,
     "libraries to load in every worker", .separator = ":"},
    {"cpus", "LIST|shared", parse_cpus, FIELD(cpus), FOR_SERVER,
     "CPUs to divide among the slots; all by default", .separator = ","},
    {"env", "NAME=VALUE...", parse_environment, FIELD(env), FOR_SERVER,
     "variables to set for the servers", .separator = " ", .accumulates = true},
    {"max-session", "SECONDS", parse_duration, FIELD(max_session), FOR_SERVER,
     "end any session after this long; 0 means never", "0"},
    {"idle-timeout", "SECONDS", parse_duration, FIELD(idle_timeout), FOR_SERVER,
     "end a session that is idle this long; 0 means never", "0"},
    {"command", "COMMAND", parse_text, FIELD(command), FOR_COMMAND_SERVER,
     "a shell command that runs another RPC server"},
    {"stop-command", "COMMAND", parse_text, FIELD(stop_command), FOR_COMMAND_SERVER,
     "a shell command to run after it"},
    {"recover-command", "COMMAND", parse_text, FIELD(recover_command), FOR_TRACKER,
     "a shell command to run for a rested or lost device"},
    {"recover-after", "SECONDS", parse_timeout, FIELD(recover_after), FOR_TRACKER,
     "how long a device is rested or lost before that", "60"},
    {"web-port", "N", parse_bounded_integer, FIELD(web_port), FOR_PROXY,
     "the WebSocket's port; 0: none; the first from 8888", .maximum = 65535},
    {"example-rpc", "VALUE", parse_text, FIELD(example_rpc), FOR_PROXY,
     "ignored; no example page is served"},
    {"allow-origin", "LIST", parse_text, FIELD(allow_origin), FOR_PROXY,
     "web pages that may connect, such as http://host:80", .separator = ","},
    {"web", "PORT", parse_bounded_integer, FIELD(web), FOR_SUPERVISOR,
     "serve a live page and metrics on this port", .maximum = 65535},
    {"allow-host", "LIST", parse_text, FIELD(allow_host), FOR_SUPERVISOR | FOR_WEB,
     "further DNS names of that page, such as an alias", .separator = ","},
    {"vars", "S", parse_bounded_integer, FIELD(vars), FOR_COMPOSING,
     "start this many shards of the variable service", .minimum = 1, .maximum = 1024},
    {"ranks", "N", parse_bounded_integer, FIELD(ranks), FOR_RUN,
     "start this many copies of the command", .minimum = 1, .maximum = 4096},
    {"shards", "N", parse_bounded_integer, FIELD(shards), FOR_SHARDS,
     "how many shards to start", "1", .minimum = 1, .maximum = 1024},
    {"mode", "sync|async", parse_choice, FIELD(mode), FOR_VARS,
     "apply gradients at the barrier, or on arrival", "sync"},
    {"memory-limit", "SIZE", parse_size, FIELD(memory_limit), FOR_VARS,
     "for each shard, such as 8G; half of memory by default"},
    {"checkpoint-dir", "DIR", parse_text, FIELD(checkpoint_dir), FOR_VARS | FOR_EXPORT,
     "where shards save and resume; none discards at a stop"},
    {"name", "NAME", parse_name, FIELD(name), FOR_SUPERVISOR | FOR_CONTROL | FOR_CLIENT | FOR_EXEC,
     "the stack's name, which keeps parallel stacks apart"},
    {"detach", nullptr, parse_switch, FIELD(detach), FOR_SERVICE,
     "go to the background once ready, and log to a file"},
    {"log-file", "FILE", parse_text, FIELD(log_file), FOR_SUPERVISOR,
     "append the log to this file"},
    {"parent", "PID", parse_bounded_integer, FIELD(parent), FOR_SERVICE,
     "stop when this parent process exits", .minimum = 1, .maximum = INT32_MAX},
    {"no-fork", nullptr, parse_switch, FIELD(no_fork), FOR_PROCESSES,
     "start children and workers by exec, not by fork"},
    {"silent", nullptr, parse_switch, FIELD(silent), FOR_PROCESSES | FOR_EXEC,
     "log only errors"},
    {"log-format", "text|json", parse_choice, FIELD(log_format), FOR_PROCESSES,
     "the form of log lines", "text"},
    {"start-timeout", "SECONDS", parse_duration, FIELD(start_timeout), FOR_SUPERVISOR,
     "fail unless ready by then; 0 means never"},
    {"hang-timeout", "SECONDS", parse_duration, FIELD(hang_timeout), FOR_SUPERVISOR,
     "restart a child that is silent this long; 0: never", "10"},
    {"join-timeout", "SECONDS", parse_duration, FIELD(join_timeout), FOR_SUPERVISOR,
     "the time between TERM and KILL for children", "0.1"},
    {"grace", "SECONDS", parse_duration, FIELD(grace), FOR_SUPERVISOR | FOR_EXEC,
     "the time between TERM and KILL for your programs", "5"},
    {"json", nullptr, parse_switch, FIELD(json), FOR_STATUS | FOR_DOCTOR,
     "print JSON"},
    {"watch", nullptr, parse_switch, FIELD(watch), FOR_STATUS,
     "print the status every second"},
    {"wait", nullptr, parse_switch, FIELD(wait), FOR_DRAIN,
     "return only when the sessions have ended"},
    {"timeout", "SECONDS", parse_timeout, FIELD(timeout), FOR_CLIENT,
     "how long to wait for each answer", "5"},
    {"send", "PATH", parse_text, FIELD(send), FOR_EXEC,
     "copy a file or directory to the device; repeatable"},
    {"fetch", "PATH", parse_text, FIELD(fetch), FOR_EXEC,
     "copy one back when the program has ended; repeatable"},
    {"output", "DIR", parse_text, FIELD(output), FOR_EXEC | FOR_TUNE,
     "the directory for the results"},
    {"wait-timeout", "SECONDS", parse_duration, FIELD(wait_timeout), FOR_EXEC,
     "fail if no device is free by then; 0 means never", "0"},
    {"run-timeout", "SECONDS", parse_duration, FIELD(run_timeout), FOR_EXEC,
     "stop the program after this long; 0 means never", "0"},
    {"time", "SECONDS", parse_timeout, FIELD(time), FOR_TUNE,
     "the limit for the whole command", "180"},
    {"threads", "N", parse_bounded_integer, FIELD(threads), FOR_TUNE,
     "the model's threads; all of the device's by default", .minimum = 1, .maximum = 4096},
    {"shape", "NAME=1x128", parse_text, FIELD(shape), FOR_TUNE,
     "fix the dynamic dimensions of an input; repeatable"},
    {"inputs", "FILE.npz", parse_text, FIELD(inputs), FOR_TUNE,
     "the inputs to check with; generated by default"},
    {"target", "JSON", parse_text, FIELD(target), FOR_TUNE,
     "the TVM target; detected by default"},
    {"build-scheduler", "ADDRESS", parse_text, FIELD(build_scheduler), FOR_TUNE,
     "compile candidates on this Dask cluster"},
    {},
};
// clang-format on
static_assert(COUNT(setting_table) <= SETTINGS_MAX,
              "each setting needs an entry in struct raw_settings");

const struct setting *setting_find(const char *name, size_t length)
{
    for (const struct setting *setting = setting_table; setting->name; setting++) {
        size_t i = 0;
        while (i < length &&
               setting->name[i] == (name[i] == '_' ? '-' : tolower((unsigned char)name[i])))
            i++;
        if (i == length && !setting->name[i])
            return setting;
    }
    return nullptr;
}

int setting_check(const char *name, const char *text)
{
    const struct setting *setting = setting_find(name, strlen(name));
    struct settings scratch = {};
    return setting->parse(setting, text, (char *)&scratch + setting->offset);
}
