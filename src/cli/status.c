/* The `status` command: a stack's status as tables or as JSON. */
#include "cli/stack_request.h"
#include "cli/table.h"

#include <stdio.h>

static void print_nonempty_table(const char *title, const char *headings, struct strings *cells)
{
    if (cells->count > 0)
        table_print(title, headings, cells);
}

static void print_children(const struct stack_status *status)
{
    struct strings cells = {};
    for (size_t i = 0; i < status->child_count; i++) {
        const struct child_status *child = &status->children[i];
        table_add_text(&cells, child->name);
        table_add_text(&cells, child->role);
        table_add_integer(&cells, child->pid);
        table_add_integer(&cells, child->port);
        table_add_text(&cells, child_status_get_state_name(child->state));
        table_add_integer(&cells, child->restart_count);
        table_add_text(&cells, child->trouble);
    }
    print_nonempty_table("Children", "name role pid port state restarts trouble", &cells);
}

static void print_devices(const struct stack_status *status)
{
    struct strings cells = {};
    for (size_t i = 0; i < status->device_count; i++) {
        const struct device_status *device = &status->devices[i];
        table_add_text(&cells, device->key);
        table_add_text(&cells, device->address);
        table_add_text(&cells, device->name);
        table_add_text(&cells, device_state_get_name(device->state));
        table_add_duration(&cells, device->lost_seconds);
        table_add_text(&cells, device->holder);
        table_add_text(&cells, device->user);
        table_add_text(&cells, device->account);
        table_add_text(&cells, device->program);
        table_add_duration(&cells, device->held_seconds);
        table_add_duration(&cells, device->idle_seconds);
        table_add_text(&cells, device->session);
        table_add_text(&cells, device->runtime);
    }
    print_nonempty_table(
        "Devices",
        "key address name state ?lost holder ?user ?account ?program held idle session "
        "runtime",
        &cells);
}

static void print_failures(const struct stack_status *status)
{
    struct strings cells = {};
    for (size_t i = 0; i < status->device_count; i++) {
        const struct device_status *device = &status->devices[i];
        if (!device->last_error)
            continue;
        table_add_text(&cells, device->key);
        table_add_text(&cells, device->name);
        for (enum failure_kind kind = 0; kind < FAILURE_KIND_COUNT; kind++)
            table_add_integer(&cells, device->failure_counts[kind]);
        table_add_duration(&cells, device->last_error_seconds);
        table_add_text(&cells, device->last_error);
    }
    static_assert(FAILURE_KIND_COUNT == 5, "each failure kind needs a heading");
    print_nonempty_table("Failures", "key name load crash timeout unused other ago error", &cells);
}

static void print_shards(const struct stack_status *status)
{
    struct strings cells = {};
    for (size_t i = 0; i < status->child_count; i++) {
        const struct shard_status *shard = &status->children[i].shard;
        if (shard->step < 0)
            continue;
        table_add_text(&cells, status->children[i].name);
        table_add_integer(&cells, shard->step);
        table_add_integer(&cells, shard->row_count);
        table_add_integer(&cells, shard->byte_count);
        table_add_integer(&cells, shard->checkpoint_step);
    }
    print_nonempty_table("Shards", "name step rows bytes checkpoint", &cells);
}

static int add_waiters(struct strings *cells, const struct queue_status *queue)
{
    for (size_t i = 0; i < json_array_size(queue->waiters); i++) {
        struct waiter_status waiter;
        if (waiter_status_decode(json_array_get(queue->waiters, i), &waiter) < 0)
            return -1;
        AUTO_FREE char *priority = format_string("%g", waiter.priority);
        table_add_text(cells, queue->key);
        table_add_text(cells, waiter.peer);
        table_add_text(cells, waiter.user);
        table_add_text(cells, priority);
        table_add_duration(cells, waiter.waited_seconds);
    }
    return 0;
}

static int print_queues(const struct stack_status *status)
{
    AUTO_STRINGS queue_cells = {}, waiter_cells = {};
    for (size_t i = 0; i < json_array_size(status->queues); i++) {
        struct queue_status queue;
        if (queue_status_decode(json_array_get(status->queues, i), &queue) < 0 ||
            add_waiters(&waiter_cells, &queue) < 0)
            return -1;
        table_add_text(&queue_cells, queue.key);
        table_add_integer(&queue_cells, queue.free_count);
        table_add_integer(&queue_cells, queue.pending_count);
    }
    print_nonempty_table("Queues", "key free pending", &queue_cells);
    print_nonempty_table("Waiting", "key peer ?user priority waited", &waiter_cells);
    return 0;
}

static void print_sessions(const struct stack_status *status)
{
    struct strings cells = {};
    const char *outcome;
    json_t *count;
    json_object_foreach (status->session_counts, outcome, count) {
        table_add_text(&cells, outcome);
        table_add_integer(&cells, json_integer_value(count));
    }
    print_nonempty_table("Sessions", "outcome count", &cells);
}

static int print_tables(const struct stack_status *status)
{
    printf("stack %s: %s, pid %lld, up %.0f s\n", status->name, status->state, status->pid,
           status->uptime_seconds);
    print_children(status);
    print_devices(status);
    print_failures(status);
    print_shards(status);
    if (print_queues(status) < 0)
        return -1;
    print_sessions(status);
    return 0;
}

int command_status(const struct arguments *arguments)
{
    const struct settings *flags = &arguments->flags;
    setvbuf(stdout, nullptr, _IOFBF, KIB(64)); /* one write for each screen avoids flicker */
    for (;;) {
        AUTO_STACK_STATUS status = {};
        if (request_status(flags, &status) < 0)
            return get_request_exit_status();
        if (flags->watch && isatty(STDOUT_FILENO))
            fputs("\033[H\033[J", stdout);
        if (flags->json)
            json_dumpf(status.document, stdout, JSON_REAL_PRECISION(12));
        else if (print_tables(&status) < 0)
            return -1;
        if (flags->json || flags->watch)
            putchar('\n');
        if (!flags->watch || fflush(stdout) != 0)
            return EXIT_SUCCESS;
        sleep(1);
    }
}
