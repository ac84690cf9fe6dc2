/* Forks an executor, gives it a private directory, enforces its deadline and explains its death. */
#include "session/measure/executor.h"

#include "base/error.h"
#include "os/fault.h"
#include "os/process.h"
#include "runtime/loader/image.h"
#include "session/crash.h"
#include "session/functions/loading.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* Without a process descriptor, a descendant that holds the channel hides the executor's exit. */
constexpr double POLL_SECONDS_MAX = 5;

/* What a running executor is sent for its next candidate. The signature follows. */
struct job_message {
    struct measure_request request;
    uint32_t first_set, end_set;
    size_t signature_size;
    char directory[PATH_MAX];
};

static void set_module_path(struct module_file *file, const struct job *job, const char *directory)
{
    free(file->path);
    file->path = format_string("%s/candidate%s", directory, job->request.module_suffix);
}

static void run_in_directory(struct executor *executor, struct session *session,
                             const struct job *job, const char *directory)
{
    static char variable[sizeof "TMPDIR=" + PATH_MAX]; /* setenv() would fault in the heap */
    stpcpy(stpcpy(variable, "TMPDIR="), directory);
    session->work_directory = directory;
    if (chdir(directory) < 0 || putenv(variable) != 0)
        _exit(EXIT_FAILURE);
    run_candidate(session, job, &executor->arguments, &executor->module_file, executor->report);
}

static bool receive_exactly(int channel, void *data, size_t size)
{
    return size == 0 || recv(channel, data, size, MSG_WAITALL) == (ssize_t)size;
}

static void serve_further_jobs(struct executor *executor, struct session *session, struct span task)
{
    struct job_message message;
    while (write(executor->channel, "", 1) == 1 &&
           receive_exactly(executor->channel, &message, sizeof message)) {
        AUTO_FREE char *signature = check_allocation(malloc(message.signature_size + 1));
        struct job job = {.request = message.request,
                          .task = task,
                          .signature = {signature, message.signature_size},
                          .first_set = message.first_set,
                          .end_set = message.end_set};
        if (!receive_exactly(executor->channel, signature, message.signature_size) ||
            parse_job(&job) < 0)
            _exit(EXIT_FAILURE);
        set_module_path(&executor->module_file, &job, message.directory);
        run_in_directory(executor, session, &job, message.directory);
        free(job.arguments);
    }
}

[[noreturn]] static void run_executor(struct executor *executor, struct session *session,
                                      const struct job *job, const char *directory)
{
    setpgid(0, 0);
    set_process_name("kernel");
    /* Descriptors of --load-library stay open, since a kernel may need them. */
    close(session->connection.fd);
    close(session->connection.shared_file);
    close(session->task_cache_file);
    if (!session->retains_all_files) /* a core file would be removed with its directory */
        set_core_size_limit(0);
    session->shared = &executor->report->crash;
    redirect_crash_report(session->shared);
    run_in_directory(executor, session, job, directory);
    if (job->request.device_type != kDLCPU)
        serve_further_jobs(executor, session, job->task);
    _exit(EXIT_SUCCESS);
}

static int start_executor(struct executor *executor, struct session *session, const struct job *job,
                          const char *directory)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
        return fail("cannot create a socket pair: %m");
    AUTO_CLOSE int parent_end = pair[0], child_end = pair[1];
    adopt_orphans();
    fflush(stdout);
    pid_t worker = getpid(), pid = fork();
    if (pid < 0)
        return fail("cannot fork a process for the candidate: %m");
    if (pid == 0) {
        set_parent_death_signal(SIGKILL);
        if (getppid() != worker)
            _exit(EXIT_FAILURE);
        close(parent_end);
        executor->channel = child_end;
        run_executor(executor, session, job, directory);
    }
    executor->pid = pid;
    executor->channel = take_fd(&parent_end);
    executor->process_fd = open_pidfd(pid);
    return 0;
}

/* A failure means that the executor has died, which waiting for it reports. */
static void send_job(const struct executor *executor, const struct job *job, const char *directory)
{
    struct job_message message = {job->request, job->first_set, job->end_set, job->signature.size};
    snprintf(message.directory, sizeof message.directory, "%s", directory);
    if (write_all(executor->channel, &message, sizeof message) == 0)
        write_all(executor->channel, job->signature.data, job->signature.size);
}

static bool has_exited(const struct executor *executor)
{
    siginfo_t status = {};
    return waitid(P_PID, (id_t)executor->pid, &status, WEXITED | WNOHANG | WNOWAIT) < 0 ||
           status.si_pid != 0;
}

/* Returns false at the deadline. Frequent wake-ups would disturb the measurement. */
static bool wait_for_executor(const struct executor *executor, double timeout_seconds)
{
    struct pollfd events[] = {{executor->channel, POLLIN}, {executor->process_fd, POLLIN}};
    double longest =
        timeout_seconds > 0 ? MIN(timeout_seconds, POLL_SECONDS_MAX) : POLL_SECONDS_MAX;
    for (double backoff = 50e-6; !has_exited(executor);) {
        double remaining =
            timeout_seconds > 0 ? executor->report->deadline - get_monotonic_seconds() : longest;
        if (!(remaining > 0))
            return false;
        /* The channel closes shortly before the process can be reaped. */
        if (events[0].fd < 0 && events[1].fd < 0)
            longest = MIN(backoff *= 2, 0.1);
        double seconds = MIN(remaining, longest), whole = floor(seconds);
        ppoll(events, COUNT(events),
              &(struct timespec){(time_t)whole, (long)((seconds - whole) * 1e9)}, nullptr);
        if (events[0].revents && read(executor->channel, &(char){}, 1) != 1)
            events[0].fd = -1;
        if (events[0].revents && events[0].fd >= 0 && executor->report->is_complete)
            break;
    }
    return true;
}

int executor_stop(struct executor *executor)
{
    int wait_status = 0;
    if (!executor->pid)
        return 0;
    kill(executor->pid, SIGKILL);
    kill(-executor->pid, SIGKILL);
    while (waitpid(executor->pid, &wait_status, 0) < 0 && errno == EINTR)
        continue;
    while (kill_children(SIGKILL, nullptr) > 0)
        wait(nullptr);
    executor->pid = 0;
    close_fd(&executor->channel);
    close_fd(&executor->process_fd);
    return wait_status;
}

static void report_crash(const struct executor *executor, int wait_status)
{
    struct executor_report *report = executor->report;
    AUTO_FREE char *ending = describe_exit(wait_status);
    AUTO_FREE char *access =
        arguments_explain_fault(&executor->arguments, (uintptr_t)report->crash.fault_address);
    int length = (int)strnlen(report->crash.crash, sizeof report->crash.crash);
    report->reply = (struct measure_reply){MEASURE_CRASHED};
    snprintf(report->reply.message, sizeof report->reply.message,
             "the kernel crashed: its process %s%s%s%s%.*s", ending, access ? ": " : "",
             access ? access : "", length ? "\n" : "", length ? length - 1 : 0,
             report->crash.crash);
}

static void collect_report(struct executor *executor, const struct job *job)
{
    struct executor_report *report = executor->report;
    bool is_in_time = wait_for_executor(executor, job->request.timeout_seconds);
    if (is_in_time && report->is_complete && report->reply.outcome == MEASURE_OK &&
        job->request.device_type != kDLCPU && !has_exited(executor))
        return;
    int wait_status = executor_stop(executor);
    if (!is_in_time) {
        report->reply = (struct measure_reply){MEASURE_TIMED_OUT};
        snprintf(report->reply.message, sizeof report->reply.message,
                 "the kernel did not return within the timeout of %g s",
                 job->request.timeout_seconds);
    } else if (!report->is_complete || report->reply.outcome > MEASURE_DEVICE_ERROR ||
               !(report->reply.seconds >= 0 && report->reply.seconds < INFINITY)) {
        report_crash(executor, wait_status);
    }
}

static int write_module(const char *path, struct span module)
{
    AUTO_CLOSE int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0 || write_all(file, module.data, module.size) < 0)
        return fail("cannot write a module of %zu bytes to %s: %m", module.size, path);
    return 0;
}

static int reset_report(struct executor *executor, const struct job *job)
{
    if (!executor->report) {
        void *memory = mmap(nullptr, sizeof *executor->report, PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED)
            return fail("cannot map memory for a candidate's report: %m");
        executor->report = memory;
    }
    memset(executor->report, 0, sizeof *executor->report);
    executor->report->deadline = get_monotonic_seconds() + job->request.timeout_seconds;
    return 0;
}

/* Otherwise every executor would bind TVM's lazy symbols and initialize its static objects. */
static void warm_up_runtime()
{
    AUTO_VALUE module = {}, function = {};
    if (CALL_GLOBAL(&module, "ffi.SystemLib", TEXT_VALUE("rpcstack_empty_")) == 0)
        module.module->find(module.module, "absent", true, &function);
}

/* Linking in a new process takes several times as long, since it must fault in all its pages. */
static int link_and_start(struct executor *executor, struct session *session, const struct job *job)
{
    struct module_file *file = &executor->module_file;
    if (!executor->is_runtime_warm)
        warm_up_runtime();
    executor->is_runtime_warm = true;
    if (job->request.device_type == kDLCPU && is_object_code_path(file->path))
        file->image = link_archive(file->path); /* the executor reports a failure */
    return start_executor(executor, session, job, executor->directory.path);
}

/* Creating and removing a directory costs as much as the fork, so an unchanged one is reused. */
static void clean_up_job(struct executor *executor, const struct session *session)
{
    struct module_file *file = &executor->module_file;
    if (file->image)
        image_close(file->image);
    file->image = nullptr;
    if (session->retains_all_files)
        workdir_release(&executor->directory);
    else if (unlink(file->path) < 0 || !workdir_is_pristine(&executor->directory))
        workdir_remove(&executor->directory);
}

int executor_run(struct executor *executor, struct session *session, const struct job *job,
                 struct span module)
{
    struct workdir *directory = &executor->directory;
    if (job->request.device_type != kDLCPU)
        arguments_clear(&executor->arguments);
    else if (arguments_prepare(&executor->arguments, session->runtime, job) < 0)
        return -1;
    if (!directory->path && workdir_create(session->work_directory, directory) < 0)
        return -1;
    set_module_path(&executor->module_file, job, directory->path);
    int status =
        write_module(executor->module_file.path, module) < 0 ? -1 : reset_report(executor, job);
    if (status == 0 && executor->pid)
        send_job(executor, job, directory->path);
    else if (status == 0)
        status = link_and_start(executor, session, job);
    if (status == 0)
        collect_report(executor, job);
    clean_up_job(executor, session);
    return status;
}
