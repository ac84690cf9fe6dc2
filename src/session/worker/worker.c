/* Prepares a runtime, waits for a socket, and serves it. */
#include "session/worker/worker.h"

#include "base/error.h"
#include "base/text.h"
#include "os/fault.h"
#include "os/memory.h"
#include "protocol/control/control.h"
#include "runtime/installed/selection.h"
#include "session/crash.h"
#include "session/session.h"
#include "session/worker/function_tables.h"

#include <signal.h>
#include <stdio.h>
#include <sysexits.h>

constexpr size_t CORE_MAX = MIB(1024);
/* The members of struct worker_options, in order. */
#define OPTIONS_FORMAT "[[oo] oooo bb]"

static int send_options(int channel, enum control_kind kind, const struct worker_options *options,
                        int fd)
{
    char *const *runtimes = options->runtimes->directories;
    json_auto_t *members =
        json_pack(OPTIONS_FORMAT, json_from_string(runtimes[GENERATION_CURRENT]),
                  json_from_string(runtimes[GENERATION_OLD]), json_from_string(options->libraries),
                  json_from_string(options->id), json_from_string(options->work_directory),
                  json_from_string(options->data_directory), options->is_retained,
                  options->retains_all_files);
    return control_send(channel, &(struct control){kind, .worker = {getpid(), members}}, fd);
}

int worker_prepare(int channel, const struct worker_options *options, int shared_file)
{
    static int task_cache_file = -1; /* one for all workers of this server */
    if (task_cache_file < 0)
        task_cache_file = create_memory_file("tasks", 0);
    if (send_options(channel, CONTROL_PREPARE, options, shared_file) < 0)
        return -1;
    /* A message carries only one descriptor. */
    return send_options(channel, CONTROL_PREPARE, options, task_cache_file);
}

int worker_serve(int channel, const struct worker_options *options, int client)
{
    return send_options(channel, CONTROL_SESSION, options, client);
}

/* The strings are borrowed from `message`. */
static int decode_options(const struct control *message, struct installations *runtimes,
                          struct worker_options *options)
{
    json_t *current, *old, *libraries, *id, *work_directory, *data_directory;
    int is_retained, retains_all_files;
    if (json_unpack((json_t *)message->worker.encoded_options, OPTIONS_FORMAT, &current, &old,
                    &libraries, &id, &work_directory, &data_directory, &is_retained,
                    &retains_all_files) < 0)
        return fail("the server sent invalid worker options");
    *runtimes = (struct installations){
        {(char *)json_string_value(current), (char *)json_string_value(old)}};
    *options = (struct worker_options){runtimes,
                                       json_string_value(libraries),
                                       json_string_value(id),
                                       json_string_value(work_directory),
                                       json_string_value(data_directory),
                                       is_retained,
                                       retains_all_files};
    return 0;
}

static int prepare_worker(struct session *session, const struct worker_options *options,
                          int shared_file)
{
    AUTO_STRINGS libraries = split_string(options->libraries, ":");
    if (!(session->shared = map_shared(shared_file, sizeof *session->shared)))
        return fail("cannot map the shared state: %m");
    if (runtimes_configure(options->runtimes) < 0 || runtimes_add_libraries(&libraries) < 0)
        return -1;
    install_crash_handler(session->shared);
    return 0;
}

static int worker_main(int channel)
{
    set_parent_death_signal(SIGKILL);
    struct session session = {.function_tables = session_function_tables, .task_cache_file = -1};
    AUTO_CONTROL preparation = {}, cache_message = {}, session_message = {};
    struct installations runtimes;
    struct worker_options options;
    int shared_file = -1, client = -1;
    if (control_receive(channel, &preparation, &shared_file) < 0 ||
        control_receive(channel, &cache_message, &session.task_cache_file) < 0 ||
        getppid() != preparation.worker.server_pid)
        return EX_UNAVAILABLE;
    if (decode_options(&preparation, &runtimes, &options) < 0 ||
        prepare_worker(&session, &options, shared_file) < 0) {
        control_send(channel, &(struct control){CONTROL_ERROR, .error = get_error_message()}, -1);
        return EX_CONFIG;
    }
    control_send(channel, &(struct control){CONTROL_READY}, -1);

    if (control_receive(channel, &session_message, &client) < 0 || client < 0 ||
        decode_options(&session_message, &runtimes, &options) < 0)
        return EX_UNAVAILABLE;
    session.id = options.id;
    session.work_directory = options.work_directory;
    session.data_directory = options.data_directory;
    session.is_retained = options.is_retained;
    session.retains_all_files = options.retains_all_files;
    bool have_runtimes_changed =
        !json_equal(json_array_get(session_message.worker.encoded_options, 0),
                    json_array_get(preparation.worker.encoded_options, 0));
    if (have_runtimes_changed && runtimes_configure(&runtimes) == 0)
        install_crash_handler(session.shared);
    session.runtime = get_open_runtime();
    if (chdir(session.work_directory) < 0)
        return EX_UNAVAILABLE;
    if (session.is_retained)
        set_core_size_limit(CORE_MAX);
    setlinebuf(stdout); /* keep the output of a kernel that is later killed */
    session_serve(&session, client, shared_file);
    fflush(nullptr);
    /* Skip exit handlers: those of uploaded code could only delay the exit or crash. */
    _exit(EXIT_SUCCESS);
}

const struct entry worker_entry = {"worker", worker_main};
