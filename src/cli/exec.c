/* rpcstack exec leases a device, sends files, runs a program there, and fetches its results. */
#include "base/error.h"
#include "base/log.h"
#include "cli/error_report.h"
#include "cli/exec/file_transfer.h"
#include "cli/exec/program_relay.h"
#include "cli/flags.h"
#include "cli/tracker_address.h"
#include "client/tracker/lease.h"
#include "client/tracker/messages.h"
#include "client/tracker/tracker_client.h"
#include "os/process.h"
#include "os/workdir.h"
#include "protocol/exec/extractor.h"

#include <fcntl.h>
#include <math.h>
#include <sys/wait.h>

/* As in timeout(1) and env(1), so that the usual statuses are the program's alone. */
enum { EXIT_TIMED_OUT = 124, EXIT_EXEC_FAILED = 125 };
constexpr double CONNECT_TIMEOUT = 30;

struct job {
    const struct arguments *arguments;
    struct strings inputs, results;
    const char *output_directory;
    struct exec_client client;
};

static int check_result_paths(const struct job *job)
{
    for (size_t i = 0; i < job->results.count; i++) {
        const char *path = job->results.items[i];
        AUTO_FREE char *destination = normalize_destination(path);
        if (!*path || !destination)
            return fail("--fetch: '%s' is empty or has the component '..'", path);
    }
    return 0;
}

/* Checked before the wait for a device, which may be long. */
static int check_local_paths(const struct job *job)
{
    for (size_t i = 0; i < job->inputs.count; i++)
        if (access(job->inputs.items[i], R_OK) < 0)
            return fail("cannot read %s: %m", job->inputs.items[i]);
    if (job->results.count == 0)
        return 0;
    AUTO_FREE char *contents = format_string("%s/.", job->output_directory);
    if (make_directories(job->output_directory) < 0)
        return -1;
    return access(contents, W_OK) < 0 ? fail("cannot write to %s: %m", job->output_directory) : 0;
}

/* Returns a new string. */
static char *find_only_key(const struct endpoint *tracker, double timeout)
{
    json_auto_t *reply = query_tracker(tracker, timeout, encode_summary_request());
    AUTO_FREE struct key_status *statuses = nullptr;
    AUTO_STRINGS keys = {};
    size_t status_count;
    if (!reply || decode_summary(reply, &statuses, &status_count) < 0)
        return nullptr;
    for (size_t i = 0; i < status_count; i++)
        if (statuses[i].device_count > 0)
            strings_add(&keys, statuses[i].key);
    AUTO_FREE char *list = join_strings(&keys, ", ");
    return keys.count == 1 ? copy_string(list)
                           : fail_null("choose a key with --key; the tracker at %s has these: %s",
                                       endpoint_format(tracker->host, tracker->port).text,
                                       keys.count ? list : "none");
}

static void report_wait(const char *reason)
{
    log_warning("waiting for a device: %s", reason);
}

static int is_interrupted(void *client)
{
    const struct exec_client *self = client;
    return exec_client_check_signal(client, signal_fd_read(self->signal_fd)) < 0;
}

static int open_session(const struct settings *flags, struct exec_client *client)
{
    struct lease_options lease = {.key = select_key(flags),
                                  .priority = 1,
                                  .timeout = flags->wait_timeout ? flags->wait_timeout : INFINITY,
                                  .report_wait = flags->silent ? nullptr : report_wait};
    if (select_tracker(flags, &lease.tracker) < 0)
        return -1;
    AUTO_FREE char *only_key = lease.key ? nullptr : find_only_key(&lease.tracker, flags->timeout);
    if (!lease.key && !(lease.key = only_key))
        return -1;
    struct session_options options = {.timeout = CONNECT_TIMEOUT,
                                      .interrupt_check = {is_interrupted, client}};
    if (exec_client_watch_signals(client) < 0 ||
        open_leased_session(&client->session, &lease, options) < 0)
        return -1;
    return exec_client_find_function(client);
}

/* Reports what a shell would, and returns the exit status. */
static int report_program_end(const struct job *job, const struct program_result *result)
{
    const char *name = job->arguments->operands.items[0];
    int signal = WIFSIGNALED(result->wait_status) ? WTERMSIG(result->wait_status) : 0;
    if (result->has_timed_out) {
        log_error("%s was stopped after the --run-timeout of %g s", name,
                  job->arguments->flags.run_timeout);
        return EXIT_TIMED_OUT;
    }
    if (signal && signal != SIGPIPE && signal != job->client.forwarded.number) {
        AUTO_FREE char *description = describe_exit(result->wait_status);
        log_error("%s %s", name, description);
    }
    /* A program that got SIGPIPE after an error of this process's own stream has not failed. */
    return signal == SIGPIPE && result->has_stream_error ? 0
                                                         : get_shell_status(result->wait_status);
}

static int run_job(struct job *job)
{
    const struct settings *flags = &job->arguments->flags;
    struct exec_client *client = &job->client;
    struct program_options options = {&job->arguments->operands, flags->run_timeout, flags->grace};
    struct program_result result = {};
    if (check_local_paths(job) < 0 || open_session(flags, client) < 0 ||
        send_inputs(client, &job->inputs) < 0 || relay_program(client, &options, &result) < 0)
        return -1;
    int status = report_program_end(job, &result);
    int error_count = fetch_results(client, &job->results, job->output_directory);
    if (error_count < 0)
        return wrap_error("cannot fetch the results: %s", get_error_message());
    /* A shell abandons its script after Ctrl-C only if the signal has killed the command too. */
    if (client->forwarded.is_from_terminal && WIFSIGNALED(result.wait_status) &&
        WTERMSIG(result.wait_status) == SIGINT)
        client->fatal_signal = SIGINT;
    return status == 0 && (error_count > 0 || result.has_stream_error) ? EXIT_EXEC_FAILED : status;
}

/* A server's error has several lines, and the log would escape their ends. */
static void report_job_error()
{
    AUTO_STRINGS lines = split_string(get_error_message(), "\n");
    AUTO_FREE char *line = join_strings(&lines, " ");
    log_error("%s", get_error_code() == ERROR_REMOTE_EXCEPTION ? line : get_error_message());
}

static void raise_blocked_signal(int signal)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, signal);
    raise(signal);
    sigprocmask(SIG_UNBLOCK, &signals, nullptr);
}

static void close_job(struct job *job)
{
    session_client_close(&job->client.session);
    close_fd(&job->client.signal_fd);
    strings_clear(&job->inputs);
    strings_clear(&job->results);
    if (job->client.fatal_signal)
        raise_blocked_signal(job->client.fatal_signal);
}

int command_exec(const struct arguments *arguments)
{
    __attribute__((cleanup(close_job))) struct job job = {
        arguments, get_flag_values(arguments, "send"), get_flag_values(arguments, "fetch"),
        arguments->flags.output ? arguments->flags.output : ".",
        .client = {.session.transport.fd = -1, .signal_fd = -1}};
    if (check_result_paths(&job) < 0)
        return report_error(EXIT_USAGE);
    int status = run_job(&job);
    if (status < 0 && !job.client.fatal_signal)
        report_job_error();
    return status < 0 ? EXIT_EXEC_FAILED : status;
}
