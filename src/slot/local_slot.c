/* Keeps a worker ready, passes it a session, and reaps it and its descendants. */
#include "slot/local_slot.h"

#include "base/error.h"
#include "base/log.h"
#include "base/output_capture.h"
#include "base/text.h"
#include "os/memory.h"
#include "os/workdir.h"
#include "protocol/control/channel.h"
#include "runtime/builtin/linking.h"
#include "slot/lease.h"
#include "slot/runtimes.h"

#include <sys/statvfs.h>

constexpr double RETRY_SECONDS = 0.2;

static struct {
    struct slot_context context;
    char *data_directory;
    ev_timer retry_timer;

    pid_t worker_pid; /* 0 once reaped: from then on the kernel may reuse the pid */
    struct channel channel;
    struct output_capture output;
    bool is_worker_ready;
    char *worker_error;
    bool is_reaping;       /* the worker is dead, and its descendants are being killed */
    bool has_been_ready;   /* some worker has become ready, so the runtime and libraries do load */
    bool has_spawn_failed; /* the last attempt to start a worker failed */
    bool is_closing;
} slot;

static bool is_slot_free()
{
    return slot.has_been_ready && !slot.is_reaping && !slot.is_closing && !lease_is_active() &&
           !ev_is_active(&slot.retry_timer);
}

static const char *get_slot_error()
{
    return nullptr;
}

char *local_slot_get_runtime_name()
{
    return installations_describe(slot.context.worker_options.runtimes);
}

void local_slot_resume_output()
{
    output_capture_resume(&slot.output);
}

static void describe_slot(json_t *report)
{
    AUTO_FREE char *runtime = local_slot_get_runtime_name();
    json_object_set_new(report, "runtime", json_string(runtime));
    lease_describe(report);
}

static void kill_worker()
{
    if (slot.worker_pid)
        kill(slot.worker_pid, SIGKILL);
}

static void on_worker_message(struct channel *, const struct control *message)
{
    if (message->kind == CONTROL_ERROR && !slot.worker_error)
        slot.worker_error = copy_string(message->error);
    slot.is_worker_ready |= message->kind == CONTROL_READY;
    if (slot.worker_pid && slot.is_worker_ready && !slot.has_been_ready) {
        slot.has_been_ready = true;
        slot.context.handlers->on_change();
    }
}

static int start_worker()
{
    if (slot.worker_pid || slot.is_closing)
        return 0;
    memset(slot.context.shared, 0, sizeof *slot.context.shared);
    if (ftruncate(slot.context.shared_fd, sizeof *slot.context.shared) < 0)
        log_warning("cannot release what was read ahead: %m");
    int channel;
    AUTO_CLOSE int output = output_capture_open(&slot.output);
    pid_t pid = output < 0 ? -1
                           : spawn_entry(&worker_entry,
                                         slot.context.settings->no_fork ? LAUNCH_EXEC : LAUNCH_FORK,
                                         nullptr, output, &channel);
    if (pid < 0) {
        if (!slot.has_spawn_failed)
            log_error("%s; trying again", get_error_message());
        slot.has_spawn_failed = true;
        timer_arm(&slot.retry_timer, RETRY_SECONDS);
        return -1;
    }
    slot.worker_pid = pid;
    if (worker_prepare(channel, &slot.context.worker_options, slot.context.shared_fd) < 0)
        kill_worker(); /* its exit is then handled like any other */
    slot.is_worker_ready = slot.has_spawn_failed = false;
    channel_open(&slot.channel, channel, on_worker_message, nullptr);
    return 0;
}

static void on_retry_timer(struct ev_loop *, ev_timer *, int)
{
    if (start_worker() == 0)
        slot.context.handlers->on_change();
}

static void serve_client(int client_fd, const struct session_params *params)
{
    if (start_worker() < 0) {
        close(client_fd);
        return;
    }
    slot_runtimes_refresh();
    int channel = stream_is_open(&slot.channel.stream) ? stream_get_fd(&slot.channel.stream) : -1;
    lease_begin(client_fd, params, channel);
}

static void handle_worker_exit(int wait_status)
{
    kill(-slot.worker_pid, SIGKILL); /* its group, which is all that can be found without /proc */
    slot.worker_pid = 0;
    slot.is_reaping = true;
    channel_finish(&slot.channel);
    AUTO_FREE char *error = slot.worker_error;
    AUTO_FREE char *exit_description =
        error ? format_string("could not start: %s", error) : describe_exit(wait_status);
    AUTO_FREE char *last_output = output_capture_get_last_lines(&slot.output);
    slot.worker_error = nullptr;
    if (lease_is_active()) {
        lease_handle_worker_exit(exit_description, last_output);
    } else if (!slot.is_closing && !slot.has_been_ready) {
        set_error("the worker %s", exit_description);
        slot.context.handlers->on_fatal_error();
    } else if (!slot.is_closing) {
        log_warning("the waiting worker %s", exit_description);
        if (!slot.is_worker_ready)
            loop_finish(EXIT_FAILURE); /* the supervisor restarts the server with a backoff */
        timer_arm(&slot.retry_timer, RETRY_SECONDS);
    }
}

static void finish_reaping()
{
    slot.is_reaping = false;
    output_capture_close(&slot.output);
    if (lease_is_active())
        lease_end();
    if (slot.is_closing) {
        loop_finish(EXIT_SUCCESS);
    } else if (is_slot_free()) {
        /* Offer first, so that the offer is in transit while the next worker starts. */
        slot.context.handlers->on_change();
        start_worker();
    }
}

static void handle_child_exit(pid_t pid, int wait_status)
{
    if (pid == slot.worker_pid)
        handle_worker_exit(wait_status);
    if (slot.is_reaping && kill_children(SIGKILL, nullptr) == 0)
        finish_reaping();
}

static void close_slot()
{
    slot.is_closing = true;
    lease_abort(OUTCOME_STOPPED, "the server is stopping");
    kill_worker();
    if (!slot.worker_pid && !slot.is_reaping)
        loop_finish(EXIT_SUCCESS);
}

static int check_work_directory(const char *parent)
{
    struct workdir probe;
    struct statvfs mount;
    if (workdir_create(parent, &probe) < 0)
        return -1;
    if (!static_libc_symbols && statvfs(probe.path, &mount) == 0 && mount.f_flag & ST_NOEXEC)
        log_error("%s is mounted noexec, so no uploaded .so will load; choose another --work-dir",
                  parent ? parent : get_temp_directory());
    workdir_remove(&probe);
    return 0;
}

static int open_data_directory(const char *path)
{
    if (make_directories(path) < 0 || !(slot.data_directory = realpath(path, nullptr)) ||
        access(path, W_OK) < 0)
        return fail("data-dir: cannot use %s: %m", path);
    workdir_sweep(path);
    return 0;
}

static int open_slot(const struct settings *settings, const struct slot_handlers *handlers)
{
    struct slot_context *context = &slot.context;
    slot.output.forward = handlers->on_output;
    ev_init(&slot.retry_timer, on_retry_timer);
    if (settings->data_dir && open_data_directory(settings->data_dir) < 0)
        return -1;
    if (settings->keep &&
        (make_directories(settings->keep) < 0 || access(settings->keep, W_OK) < 0))
        return fail("keep: cannot use %s: %m", settings->keep);
    *context = (struct slot_context){settings, handlers, .kill_worker = kill_worker,
                                     .worker_options = {slot_runtimes_open(settings),
                                                        settings->load_library,
                                                        .data_directory = slot.data_directory,
                                                        settings->keep, settings->keep_all}};
    if (!context->worker_options.runtimes)
        return -1;
    context->shared_fd = create_memory_file("session", sizeof *context->shared);
    if (context->shared_fd < 0 ||
        !(context->shared = map_shared(context->shared_fd, sizeof *context->shared)))
        return fail("cannot create the shared state: %m");
    lease_init(context);
    adopt_orphans();
    start_worker();
    return check_work_directory(settings->work_dir);
}

const struct slot local_slot = {
    .open = open_slot,
    .is_free = is_slot_free,
    .has_session = lease_is_active,
    .get_error = get_slot_error,
    .serve_client = serve_client,
    .abort_session = lease_abort,
    .describe = describe_slot,
    .handle_exit = handle_child_exit,
    .close = close_slot,
};
