/* Runs a shard as a child of the supervisor. */
#include "vars/server/role.h"

#include "base/error.h"
#include "base/log.h"
#include "net/listener.h"
#include "roles/role.h"
#include "vars/server/persistence.h"
#include "vars/server/serve.h"

static struct shard shard;

static void report_first_data()
{
    role_send_event(CONTROL_HOLDS_DATA);
}

static void on_connection(int fd)
{
    shard_serve_connection(&shard, fd);
}

static int resume_shard(bool held_data)
{
    int has_checkpoint = shard_resume(&shard);
    if (has_checkpoint == 0 && held_data) {
        shard.unavailable_reason =
            "this shard was restarted and has no checkpoint, so its variables are lost; "
            "restart the service to start a new model";
        log_error("%s", shard.unavailable_reason);
    }
    return MIN(has_checkpoint, 0);
}

static size_t get_memory_limit(const struct settings *settings)
{
    long long half_of_memory = (long long)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
    uint64_t limit = (uint64_t)(settings->memory_limit ? settings->memory_limit : half_of_memory);
    return (size_t)MIN(limit, SIZE_MAX / 2);
}

static int start_shard(const struct setup *setup, int fd)
{
    const struct settings *settings = &setup->settings;
    const char *directory = settings->checkpoint_dir;
    static struct listener listener;
    shard_init(&shard, strcasecmp(settings->mode, "async") == 0, get_memory_limit(settings),
               role_send_throttled_heartbeat);
    shard.on_first_data = report_first_data;
    shard.autosaves = !directory;
    if (directory && string_equal(directory, "none"))
        directory = nullptr;
    if (archive_open(&shard.archive, directory, setup->name, (size_t)settings->shards,
                     role_send_throttled_heartbeat) < 0 ||
        resume_shard(setup->held_data) < 0 ||
        listener_open(&listener, fd, settings->allow, settings->keep_alive, on_connection) < 0)
        return -1;
    role_report_ready();
    return 0;
}

static void stop_shard()
{
    static bool has_stopped;
    if (has_stopped)
        return;
    has_stopped = true;
    /* Requests that the event loop has already queued must not succeed after the save. */
    shard.unavailable_reason = "the service is stopping";
    int status = shard_save_at_stop(&shard);
    if (status < 0)
        role_send(&(struct control){CONTROL_ERROR, .error = get_error_message()});
    loop_finish(status < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
}

static json_t *create_report()
{
    int64_t checkpoint_step = shard.archive.last_step;
    return json_pack("{sI sI sI so* ss*}", "step", (json_int_t)shard.step, "rows",
                     (json_int_t)store_count_rows(&shard.store), "bytes",
                     (json_int_t)shard.budget.used, "checkpoint",
                     checkpoint_step < 0 ? nullptr : json_integer(checkpoint_step), "trouble",
                     shard.unavailable_reason);
}

static int run_shard(int channel)
{
    static const struct role role = {.has_many_connections = true,
                                     .start = start_shard,
                                     .stop = stop_shard,
                                     .report = create_report};
    return role_run(&role, channel);
}

const struct entry vars_entry = {"vars", run_shard};
