/* Forking, signals, resource limits and descendants on Linux. */
#include "os/process.h"

#include "base/error.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

enum { CHANNEL_FD = 3, PID_LIMIT = 1 << 22 };

const char *executable_path = "/proc/self/exe";

static pid_t last_entry_pid;

static sigset_t get_write_signals()
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    sigaddset(&set, SIGTTOU);
    sigaddset(&set, SIGXFSZ);
    return set;
}

void block_write_signals()
{
    sigset_t set = get_write_signals();
    sigprocmask(SIG_BLOCK, &set, nullptr);
}

void close_from(int first)
{
    enum { CLOSE_RANGE = 436 }; /* on every architecture; older C libraries lack the name */
    /* riscv64 sign-extends ~0U, and qemu then keeps treating a reused number as a signalfd. */
    if (syscall(CLOSE_RANGE, first, INT32_MAX, 0) == 0)
        return;
    DIR *open_files = opendir("/proc/self/fd");
    for (const struct dirent *file; open_files && (file = readdir(open_files));) {
        int fd = (int)strtol(file->d_name, nullptr, 10);
        if (fd >= first && fd != dirfd(open_files))
            close(fd);
    }
    if (open_files)
        closedir(open_files);
}

int64_t set_open_file_limit(int64_t soft)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    int64_t previous = (int64_t)MIN(limit.rlim_cur, INT32_MAX);
    limit.rlim_cur = MIN((rlim_t)soft, limit.rlim_max);
    setrlimit(RLIMIT_NOFILE, &limit);
    return previous;
}

void set_parent_death_signal(int signal)
{
    prctl(PR_SET_PDEATHSIG, signal);
}

enum { PIDFD_SEND_SIGNAL = 424, PIDFD_OPEN = 434 };

int open_pidfd(pid_t pid)
{
    return (int)syscall(PIDFD_OPEN, pid, 0);
}

int signal_process(pid_t pid, int handle, int signal)
{
    return handle < 0 ? kill(pid, signal)
                      : (int)syscall(PIDFD_SEND_SIGNAL, handle, signal, nullptr, 0);
}

int entry_run(const struct entry *entry, int channel)
{
    set_process_name(entry->name);
    last_entry_pid = 0;
    if (!entry->keeps_descriptors)
        close_from(channel + 1);
    fcntl(channel, F_SETFD, FD_CLOEXEC);
    sigset_t mask = get_write_signals();
    sigprocmask(SIG_SETMASK, &mask, nullptr);
    return entry->main(channel);
}

/* A board's root may have no /dev/null. */
static int open_empty_input()
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    close(ends[1]);
    return ends[0];
}

static pid_t fork_entry(const struct entry *entry, int output, int channel)
{
    pid_t pid = fork();
    if (pid != 0)
        return pid;
    setpgid(0, 0);
    /* A shell or nohup may have left these ignored. */
    signal(SIGHUP, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    dup2(channel, CHANNEL_FD);
    dup2(open_empty_input(), STDIN_FILENO);
    int status = entry_run(entry, CHANNEL_FD);
#ifdef __SANITIZE_ADDRESS__
    __lsan_do_leak_check(); /* _exit() would skip it */
#endif
    _exit(status);
}

/* Consumes the actions. */
static pid_t spawn_executable(const char *file, char *const argv[], char **environment,
                              posix_spawn_file_actions_t *actions, short group_flag)
{
    sigset_t none, defaults;
    sigemptyset(&none);
    sigfillset(&defaults);
    if (!group_flag)
        sigdelset(&defaults, SIGHUP); /* nohup is meant for the user's command */
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &defaults);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | group_flag);
    pid_t pid;
    int error = posix_spawnp(&pid, file, actions, &attributes, argv, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(actions);
    errno = error;
    return error ? -1 : pid;
}

static pid_t execute_entry(const struct entry *entry, int output, int channel, char **environment,
                           bool foreground)
{
    int child_fd = foreground ? channel : CHANNEL_FD;
    AUTO_CLOSE int input = foreground ? -1 : open_empty_input();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (!foreground) {
        posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
        posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
        posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    }
    posix_spawn_file_actions_adddup2(&actions, channel, child_fd);
    AUTO_FREE char *number = format_string("%d", child_fd);
    char *argv[] = {"rpcstack", ENTRY_FLAG, (char *)entry->name, number, nullptr};
    return spawn_executable(executable_path, argv, environment ? environment : environ, &actions,
                            foreground ? 0 : POSIX_SPAWN_SETPGROUP);
}

pid_t spawn_entry(const struct entry *entry, enum launch launch, char **environment, int output,
                  int *channel)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
        return fail("cannot start a %s: %m", entry->name);
    AUTO_CLOSE int parent_end = pair[0], child_end = pair[1];
    pid_t pid =
        launch == LAUNCH_FORK && !environment
            ? fork_entry(entry, output, child_end)
            : execute_entry(entry, output, child_end, environment, launch == LAUNCH_FOREGROUND);
    if (pid < 0)
        return fail("cannot start a %s: %m", entry->name);
    *channel = take_fd(&parent_end);
    last_entry_pid = pid;
    return pid;
}

pid_t spawn_program(char *const argv[], int output, bool own_group)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (output >= 0) {
        posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
        posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    }
    pid_t pid =
        spawn_executable(argv[0], argv, environ, &actions, own_group ? POSIX_SPAWN_SETPGROUP : 0);
    return pid < 0 ? fail("cannot run %s: %m", argv[0]) : pid;
}

pid_t spawn_session_leader(char *const argv[], const int streams[3])
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int fd = 0; fd < 3; fd++)
        posix_spawn_file_actions_adddup2(&actions, streams[fd], fd);
    return spawn_executable(argv[0], argv, environ, &actions, POSIX_SPAWN_SETSID);
}

/*
 * A daemon loses its parent, session and process group, and ssh overwrites its environment. But it
 * keeps RLIMIT_LOCKS, which Linux does not enforce, so that limit records the original session.
 */
constexpr rlim_t SESSION_TAG = 0x52000000;

static void set_session_tag(rlim_t tag)
{
    struct rlimit limit;
    getrlimit(RLIMIT_LOCKS, &limit);
    limit.rlim_cur = MIN(tag, limit.rlim_max);
    setrlimit(RLIMIT_LOCKS, &limit);
}

bool is_shared_daemon(pid_t pid)
{
    struct rlimit limit;
    if (prlimit(pid, RLIMIT_LOCKS, nullptr, &limit) < 0)
        return false;
    rlim_t original_session = limit.rlim_cur - SESSION_TAG;
    return original_session < PID_LIMIT && original_session != (rlim_t)getsid(pid);
}

pid_t spawn_with_streams(char *const argv[], const int streams[3], pid_t group)
{
    static const int keyboard_signals[] = {SIGINT, SIGQUIT, SIGTSTP};
    pid_t pid = fork();
    if (pid != 0)
        return pid < 0 ? fail("cannot run %s: %m", argv[0]) : pid;
    if (group)
        setpgid(0, group);
    else
        setsid();
    set_session_tag(SESSION_TAG + (rlim_t)getsid(0));
    for (size_t i = 0; i < COUNT(keyboard_signals); i++)
        signal(keyboard_signals[i], group ? SIG_IGN : SIG_DFL);
    for (int fd = 0; fd < 3; fd++)
        dup2(streams[fd], fd);
    close_from(STDERR_FILENO + 1);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    execvp(argv[0], argv);
    dprintf(STDERR_FILENO, "cannot run %s: %m\n", argv[0]);
    _exit(127);
}

void set_process_name(const char *name)
{
    char full[16];
    snprintf(full, sizeof full, "rpcstack-%s", name);
    prctl(PR_SET_NAME, full);
}

void adopt_orphans()
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    set_session_tag(RLIM_INFINITY); /* its descendants are its own, and not shared daemons */
}

static bool has_child(idtype_t type, pid_t pid)
{
    return waitid(type, (id_t)pid, &(siginfo_t){}, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/* A child's pid is not reused until it is reaped, so this signals no other process. */
static bool kill_if_child(pid_t pid, int signal, bool (*is_exempt)(pid_t))
{
    bool is_target = pid > 1 && has_child(P_PID, pid) && !(is_exempt && is_exempt(pid));
    if (is_target)
        kill(pid, signal);
    return is_target;
}

/* For a root without /proc. Pids are assigned in a cycle, so descendants follow their ancestor. */
static size_t kill_first_child(int signal)
{
    pid_t start = last_entry_pid ? last_entry_pid : getpid();
    for (pid_t offset = 0; offset < PID_LIMIT; offset++)
        if (kill_if_child((start + offset) % PID_LIMIT, signal, nullptr))
            return 1;
    return 0;
}

size_t kill_children(int signal, bool (*is_exempt)(pid_t))
{
    if (!has_child(P_ALL, 0))
        return 0;
    DIR *processes = opendir("/proc");
    size_t count = 0;
    for (const struct dirent *process; processes && (process = readdir(processes));)
        count += kill_if_child((pid_t)strtol(process->d_name, nullptr, 10), signal, is_exempt);
    if (processes)
        closedir(processes);
    return count == 0 && !is_exempt ? kill_first_child(signal) : count;
}

#define NAMED(signal) [signal] = #signal

char *describe_exit(int wait_status)
{
    static const char *const names[] = {
        NAMED(SIGHUP),  NAMED(SIGINT),  NAMED(SIGQUIT),   NAMED(SIGILL),  NAMED(SIGTRAP),
        NAMED(SIGABRT), NAMED(SIGBUS),  NAMED(SIGFPE),    NAMED(SIGKILL), NAMED(SIGUSR1),
        NAMED(SIGSEGV), NAMED(SIGUSR2), NAMED(SIGPIPE),   NAMED(SIGALRM), NAMED(SIGTERM),
        NAMED(SIGXCPU), NAMED(SIGXFSZ), NAMED(SIGVTALRM), NAMED(SIGPROF), NAMED(SIGSYS)};
    if (WIFEXITED(wait_status))
        return format_string("exited with status %d", WEXITSTATUS(wait_status));
    int number = WTERMSIG(wait_status);
    if ((size_t)number >= COUNT(names) || !names[number])
        return format_string("was killed by signal %d", number);
    return format_string("was killed by %s (signal %d, %s)", names[number], number,
                         strsignal(number));
}

int get_shell_status(int wait_status)
{
    return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}
