/* Decides when a device is due for recovery, and bounds the commands in number and in time. */
#include "roles/tracker/recovery.h"

#include "base/error.h"
#include "base/log.h"
#include "os/process.h"
#include "roles/tracker/matching.h"

#include <math.h>
#include <signal.h>

constexpr double COMMAND_TIMEOUT_SECONDS = 300;
constexpr double INTERVAL_SECONDS_MAX = 3600;

int recovery_init(struct recovery *recovery, struct registry *registry, const char *command,
                  double delay_seconds)
{
    *recovery = (struct recovery){registry, command, delay_seconds};
    return command && (recovery->output_fd = output_capture_open(&recovery->output)) < 0 ? -1 : 0;
}

/* A drained device is under maintenance, and must not be rebooted. */
static bool needs_recovery(const struct device *device)
{
    return !device_is_drained(device) &&
           (device_is_lost(device) || health_get_state(&device->health) == HEALTH_RESTED);
}

static void start_command(const struct recovery *recovery, struct recovery_process *process,
                          struct device *device)
{
    const char *state = device_state_get_name(device_is_lost(device) ? DEVICE_LOST : DEVICE_RESTED);
    /* Peers choose these strings, so they reach the shell as variables and never as code. */
    setenv("RPCSTACK_DEVICE", device->name, true);
    setenv("RPCSTACK_DEVICE_KEY", device->pool->key, true);
    setenv("RPCSTACK_DEVICE_HOST", device->host, true);
    setenv("RPCSTACK_DEVICE_STATE", state, true);
    log_warning("device %s of key %s is %s; running recover-command", device->name,
                device->pool->key, state);
    double interval = recovery->delay_seconds * pow(2, ++device->recovery_streak);
    interval = MIN(interval, MAX(INTERVAL_SECONDS_MAX, recovery->delay_seconds));
    device->next_recovery_time = get_monotonic_seconds() + interval;
    char *argv[] = {"/bin/sh", "-c", (char *)recovery->command, nullptr};
    pid_t pid = spawn_program(argv, recovery->output_fd, true);
    if (pid < 0) {
        log_error("recover-command: %s", get_error_message());
        return;
    }
    *process = (struct recovery_process){
        pid, device->number, get_monotonic_seconds() + COMMAND_TIMEOUT_SECONDS, interval};
    device->recovery_count++;
    device->is_recovering = true;
    update_availability(device);
}

static struct recovery_process *find_process(struct recovery *recovery, pid_t pid)
{
    for (size_t i = 0; i < COUNT(recovery->processes); i++)
        if (recovery->processes[i].pid == pid)
            return &recovery->processes[i];
    return nullptr;
}

static void kill_expired_commands(const struct recovery *recovery, double time)
{
    for (size_t i = 0; i < COUNT(recovery->processes); i++)
        if (recovery->processes[i].pid && time > recovery->processes[i].deadline)
            kill(-recovery->processes[i].pid, SIGKILL);
}

void recovery_run_due_commands(struct recovery *recovery)
{
    if (!recovery->command)
        return;
    kill_expired_commands(recovery, get_monotonic_seconds());
    FOR_EACH_DEVICE (recovery->registry, device) {
        struct recovery_process *free_entry = find_process(recovery, 0);
        if (device->is_recovering)
            continue;
        if (!needs_recovery(device))
            device->next_recovery_time = device->recovery_streak = 0;
        else if (device->next_recovery_time == 0)
            device->next_recovery_time = get_monotonic_seconds() + recovery->delay_seconds;
        else if (free_entry && get_monotonic_seconds() >= device->next_recovery_time &&
                 !device_is_held(device))
            start_command(recovery, free_entry, device);
    }
}

void recovery_handle_exit(struct recovery *recovery, pid_t pid, int wait_status)
{
    struct recovery_process *process = find_process(recovery, pid);
    if (!process)
        return;
    process->pid = 0;
    struct device *device = registry_find_device(recovery->registry, process->device_number);
    AUTO_FREE char *description = describe_exit(wait_status);
    log_line(wait_status ? LOG_ERR : LOG_INFO, nullptr, "recover-command for %s %s",
             device ? device->name : "a forgotten device", description);
    if (!device)
        return;
    device->is_recovering = false;
    device->next_recovery_time = get_monotonic_seconds() + process->interval_seconds;
    if (wait_status == 0)
        health_allow_retry(&device->health);
    update_availability(device);
}

void recovery_kill_commands(struct recovery *recovery)
{
    kill_expired_commands(recovery, (double)INFINITY);
    output_capture_close(&recovery->output);
}
