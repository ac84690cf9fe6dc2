/* Starts the tracker, and handles its supervisor's control messages. */
#include "roles/tracker/tracker.h"

#include "base/log.h"
#include "roles/role.h"
#include "roles/tracker/connection.h"
#include "roles/tracker/matching.h"
#include "roles/tracker/recovery.h"
#include "roles/tracker/report.h"
#include "roles/tracker/sessions.h"
#include "roles/tracker/wait_reasons.h"

static struct tracker tracker;
static struct recovery recovery;
static ev_timer tick_timer;

static void end_watcher_grace_periods()
{
    FOR_EACH_DEVICE (&tracker.registry, device)
        if (device->peer && device->watcher_deadline > 0 &&
            get_monotonic_seconds() > device->watcher_deadline) {
            device->watcher_deadline = 0;
            drain_store_mark_changed(&tracker.drains);
            update_availability(device);
        }
}

static void on_tick(struct ev_loop *, ev_timer *, int)
{
    history_record_pending(&tracker.history, tracker.queues.pending_count);
    sessions_log_losses(&tracker.registry);
    log_wait_reasons(&tracker);
    recovery_run_due_commands(&recovery);
    end_watcher_grace_periods();
    drain_store_flush(&tracker.drains);
}

static void on_connection(int fd)
{
    connection_serve(&tracker, fd);
}

static int start_tracker(const struct setup *setup, int listener)
{
    const struct settings *settings = &setup->settings;
    union address address = get_local_address(listener);
    if (drain_store_open(&tracker.drains, &tracker.registry, address_get_port(&address)) < 0 ||
        recovery_init(&recovery, &tracker.registry, settings->recover_command,
                      settings->recover_after) < 0 ||
        listener_open(&tracker.listener, listener, settings->allow, settings->keep_alive,
                      on_connection) < 0)
        return -1;
    ev_timer_init(&tick_timer, on_tick, 1, 1);
    ev_timer_start(event_loop, &tick_timer);
    role_report_ready();
    return 0;
}

static json_t *create_report()
{
    role_send_event(CONTROL_REPORT_PENDING);
    history_record_pending(&tracker.history, tracker.queues.pending_count);
    return report_encode_status(&tracker);
}

static void set_drained(struct device *device, bool is_drained)
{
    if (device->is_drained != is_drained)
        log_info("device %s of key %s is %s", device->name, device->pool->key,
                 is_drained ? "drained" : "resumed");
    registry_set_drained(&tracker.registry, device, is_drained);
    if (!is_drained)
        health_clear_failures(&device->health);
    update_availability(device);
}

static void handle_control_message(const struct control *message)
{
    enum control_kind kind = message->kind;
    if (kind != CONTROL_DRAIN && kind != CONTROL_RESUME && kind != CONTROL_FORGET)
        return;
    for (size_t i = 0; i < json_array_size(message->selection.device_ids); i++) {
        struct device *device = registry_find_device(
            &tracker.registry,
            json_integer_value(json_array_get(message->selection.device_ids, i)));
        if (device && kind != CONTROL_FORGET)
            set_drained(device, kind == CONTROL_DRAIN);
        else if (device && !device->peer)
            registry_remove_device(&tracker.registry, device);
    }
    role_send_event(
        CONTROL_REPORT_PENDING); /* the command waits for a report, and fsync() is slow */
    drain_store_save(&tracker.drains);
}

static void on_child_exit(pid_t pid, int wait_status)
{
    recovery_handle_exit(&recovery, pid, wait_status);
}

static void stop_tracker()
{
    drain_store_flush(&tracker.drains);
    recovery_kill_commands(&recovery);
    loop_finish(EXIT_SUCCESS);
}

static int tracker_main(int channel)
{
    static const struct role role = {.has_many_connections = true,
                                     .start = start_tracker,
                                     .stop = stop_tracker,
                                     .on_message = handle_control_message,
                                     .report = create_report,
                                     .on_child_exit = on_child_exit};
    return role_run(&role, channel);
}

const struct entry tracker_entry = {"tracker", tracker_main};
