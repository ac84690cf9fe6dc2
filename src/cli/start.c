/* The commands that start a stack. Each builds a plan, and passes it to the supervisor. */
#include "base/error.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/detach.h"
#include "cli/error_report.h"
#include "cli/tracker_address.h"
#include "client/tracker/messages.h"
#include "client/tracker/tracker_client.h"
#include "os/process.h"
#include "protocol/control/names.h"
#include "protocol/tvm/tracker_message.h"
#include "supervisor/environment.h"
#include "supervisor/supervisor.h"

#include <fcntl.h>

/* `down` must be able to find a detached stack; a stack with --parent is private. */
static const char *choose_name(const struct settings *settings, const char *default_name)
{
    if (settings->name)
        return settings->name;
    if (settings->detach)
        return "default";
    return settings->parent ? nullptr : default_name;
}

static char *choose_log_file(const struct settings *settings, const char *name)
{
    if (settings->log_file)
        return copy_string(settings->log_file);
    AUTO_FREE char *directory = settings->detach ? get_runtime_directory() : nullptr;
    return directory ? format_string("%s/%s.log", directory, name) : nullptr;
}

/* With --parent, the reader of the announcement is a program and not a shell. */
static int check_announced_key(const struct plan_request *request, const struct plan *plan)
{
    const struct child_spec *server = plan_get_first_server(plan);
    const char *key = server ? server->settings.key : plan->settings.key;
    if (!key || request->command || request->is_single_role || plan->settings.parent)
        return 0;
    return check_printable_variable("TVM_TRACKER_KEY", key);
}

static int make_plan(const struct plan_request *request, struct plan *plan)
{
    if (plan_make(request, plan) < 0 || check_announced_key(request, plan) < 0)
        return -1;
    if (request->command && (plan->settings.detach || plan->settings.parent))
        return fail("%s: run takes neither detach nor parent", plan->settings.config);
    return 0;
}

static bool summary_has_key(const json_t *summary, const char *key)
{
    AUTO_FREE char *server_key = format_string("server:%s", key);
    size_t index;
    json_t *server;
    json_array_foreach (json_object_get(summary, "server_info"), index, server) {
        struct server_record record = server_record_decode(server);
        if (record.key && string_equal(record.key, server_key))
            return true;
    }
    return false;
}

/*
 * The program's kernels must run on the servers that run starts, so those never join a tracker that
 * has other devices with their key. Returns an exit status, which is 0 if the stack may start.
 */
static int check_external_tracker(struct plan_request *request, struct plan *plan)
{
    const struct child_spec *server = plan_get_first_server(plan);
    const struct settings *settings = server ? &server->settings : &plan->settings;
    if (!*settings->tracker.host || !(server || plan->uses_inherited_tracker))
        return 0;
    json_auto_t *reply =
        query_tracker(&settings->tracker, settings->timeout, encode_summary_request());
    json_t *summary = json_array_get(reply, 1);
    if (!reply && plan->uses_inherited_tracker)
        return fail("TVM_TRACKER_HOST and TVM_TRACKER_PORT name a tracker that cannot be used: %s",
                    get_error_message());
    if (!server || !summary_has_key(summary, settings->key))
        return 0;
    if (plan->uses_inherited_tracker && request->inherited_tracker &&
        string_equal(endpoint_format(settings->tracker.host, settings->tracker.port).text,
                     request->inherited_tracker)) {
        request->inherited_tracker = nullptr;
        plan_clear(plan);
        return make_plan(request, plan) < 0 ? report_error(EXIT_USAGE) : 0;
    }
    set_error("the tracker at %s already has devices with key '%s', so the program's kernels "
              "could run on those and not on %s; choose another --key, or use those devices with "
              "--slots 0",
              endpoint_format(settings->tracker.host, settings->tracker.port).text, settings->key,
              server->name);
    return report_error(EXIT_USAGE);
}

static int start_stack(struct plan_request *request, const char *default_name)
{
    AUTO_PLAN plan = {};
    if (make_plan(request, &plan) < 0)
        return report_error(EXIT_USAGE);
    int tracker_status = request->command ? check_external_tracker(request, &plan) : 0;
    if (tracker_status != 0)
        return tracker_status;
    const struct settings *settings = &plan.settings;
    if (settings->parent) /* do not keep the host program's files and sockets open */
        close_from(STDERR_FILENO + 1);
    const char *name = choose_name(settings, default_name);
    if (name && !*name)
        name = settings->detach ? "default" : nullptr;
    AUTO_FREE char *log_file = choose_log_file(settings, name);
    AUTO_CLOSE int original_stderr = log_file && request->command
                                         ? fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)
                                         : -1;
    if (settings->detach) {
        int status = log_file ? detach_stack(log_file) : -1;
        if (status != DETACHED)
            return status;
    }
    if (log_file && log_open_file(log_file) < 0)
        return -1;
    int status = supervisor_run(request, &plan,
                                &(struct supervisor_options){name, log_file, original_stderr});
    if (status < 0 &&
        original_stderr >= 0) { /* report the error both in the log and on the terminal */
        log_error("%s", get_error_message());
        dup2(original_stderr, STDERR_FILENO);
    }
    return status;
}

int command_up(const struct arguments *arguments)
{
    return start_stack(&(struct plan_request){&arguments->flags.raw}, "default");
}

int command_role(const struct arguments *arguments)
{
    return start_stack(&(struct plan_request){.flags = &arguments->flags.raw,
                                              .is_single_role = true,
                                              .role = find_role(arguments->command->name),
                                              .tvm_flags = arguments->command->tvm_flags},
                       nullptr);
}

int command_run(const struct arguments *arguments)
{
    const struct settings *flags = &arguments->flags;
    struct plan_request request = {&flags->raw, .command = &arguments->operands};
    struct endpoint inherited = {};
    bool has_only_shards =
        flags->vars && !flags->config && !flags->key && !raw_settings_get(&flags->raw, "slots");
    if (!*flags->tracker.host && !has_only_shards && get_inherited_tracker(&inherited) < 0)
        return report_error(EXIT_USAGE);
    struct label address = endpoint_format(inherited.host, inherited.port);
    request.inherited_tracker = inherited.port ? address.text : nullptr;
    return start_stack(&request, nullptr);
}
