/* Starting processes, and making sure that they end. */
#pragma once

#include "base/util.h"

/* A part of this program that runs as a separate process. */
struct entry {
    const char *name;
    int (*main)(int channel); /* returns the exit status */
    bool keeps_descriptors;   /* inherited ones, for LAUNCH_FOREGROUND */
};

/* What spawn_entry() executes. By default, it is this version even after an upgrade. */
extern const char *executable_path;

/* The first argument of a process that spawn_entry() executes; the entry's name and channel follow.
 */
#define ENTRY_FLAG "--entry"

enum launch {
    LAUNCH_FORK,
    LAUNCH_EXEC,
    /* Executed too, but in the caller's process group and with its inherited descriptors. */
    LAUNCH_FOREGROUND,
};

/*
 * Starts an entry, and returns its pid and the parent's end of its channel.
 * Whether forked or executed, the child starts in a process group of its own, with default
 * signal dispositions, no input, `output` as its standard output and error, and no other
 * descriptor. A forked child has the caller's environment, so `environment` other than nullptr
 * means executing.
 */
pid_t spawn_entry(const struct entry *entry, enum launch launch, char **environment, int output,
                  int *channel);

/* The common entry point of forked and executed children. */
int entry_run(const struct entry *entry, int channel);

/*
 * Starts another program, found in PATH, with no signal blocked. Unless `output` is -1, it replaces
 * standard output and error. Sets errno on failure.
 */
pid_t spawn_program(char *const argv[], int output, bool own_group);

/* The same, with these three standard streams, in a new session. It sets only errno on failure. */
pid_t spawn_session_leader(char *const argv[], const int streams[3]);

/*
 * The same for a login command. If `group` is not 0, the child joins that process group instead,
 * so that it can prompt at the terminal, and ignores keyboard signals. If exec fails, the child
 * prints the error and exits with 127.
 */
pid_t spawn_with_streams(char *const argv[], const int streams[3], pid_t group);

/*
 * Whether a process descends from spawn_with_streams() and has started a session of its own, as
 * ssh's ControlPersist master and adb's server do. The user's other programs share such a daemon.
 */
bool is_shared_daemon(pid_t pid);

/* Blocks the signals whose default action terminates or stops a process that writes. */
void block_write_signals();

void close_from(int first);
/* Sets the soft limit, capped at the hard one, and returns the previous soft limit. */
int64_t set_open_file_limit(int64_t soft);
/* `signal` is delivered when the parent thread exits, even if the parent process continues. */
void set_parent_death_signal(int signal);

/* A descriptor that names a process even after its pid is reused, and is readable once it has
 * ended. It is -1 on an old kernel, and signal_process() then uses the pid. */
int open_pidfd(pid_t pid);
int signal_process(pid_t pid, int handle, int signal);

/* The name that ps shows, after "rpcstack-". */
void set_process_name(const char *name);

/* Makes orphaned descendants children of this process, so that kill_children() reaches them. */
void adopt_orphans();

/*
 * Sends a signal, or with 0 none, to each child for which `is_exempt` is nullptr or false. Returns
 * their count, zombies included. To end all descendants, call it after each reap until 0. Without
 * /proc, each call finds one child, or none if `is_exempt` is set.
 */
size_t kill_children(int signal, bool (*is_exempt)(pid_t));

/* "exited with status 3" or "was killed by SIGSEGV (Segmentation fault)". */
char *describe_exit(int wait_status);
/* The status that a shell would report. */
int get_shell_status(int wait_status);
