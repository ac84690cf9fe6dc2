/* Runs the user's recover-command for devices that have been rested or lost for a while. */
#pragma once

#include "base/output_capture.h"
#include "roles/tracker/registry.h"

enum { RECOVERY_PROCESS_COUNT_MAX = 4 };

struct recovery {
    struct registry *registry;
    const char *command; /* or nullptr */
    double delay_seconds;
    struct recovery_process {
        pid_t pid;                /* 0 if the entry is free */
        json_int_t device_number; /* the device may be removed while the command runs */
        double deadline, interval_seconds;
    } processes[RECOVERY_PROCESS_COUNT_MAX];
    struct output_capture
        output; /* shared by all commands, and by processes that they leave running */
    int output_fd;
};

int recovery_init(struct recovery *recovery, struct registry *registry, const char *command,
                  double delay_seconds);
/* Call it every second. */
void recovery_run_due_commands(struct recovery *recovery);
void recovery_handle_exit(struct recovery *recovery, pid_t pid, int wait_status);
void recovery_kill_commands(struct recovery *recovery);
