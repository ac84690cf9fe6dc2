/* rpcstack query prints the same bytes as TVM's query_rpc_tracker. */
#include "base/error.h"
#include "base/text.h"
#include "cli/stack_request.h"
#include "cli/table.h"
#include "cli/tracker_address.h"
#include "client/tracker/messages.h"
#include "client/tracker/tracker_client.h"
#include "protocol/tvm/tracker_message.h"

#include <stdio.h>

struct server_row {
    struct server_record record;
    size_t index; /* in the summary, which keeps the sort stable */
};

struct queue_row {
    const char *key;
    json_int_t free_count, pending_count;
};

static int compare_servers(const void *left, const void *right)
{
    const struct server_row *a = left, *b = right;
    int order = strcmp(a->record.key, b->record.key);
    return order ? order : a->index < b->index ? -1 : 1;
}

static int compare_queues(const void *left, const void *right)
{
    const struct queue_row *a = left, *b = right;
    return strcmp(a->key, b->key);
}

/* Returns a new object with the number of servers for each key. */
static json_t *print_servers(const json_t *servers)
{
    static const char rule[] = "------------------------------\n";
    AUTO_FREE struct server_row *rows =
        check_allocation(calloc(json_array_size(servers) + 1, sizeof *rows));
    size_t row_count = 0;
    for (size_t i = 0; i < json_array_size(servers); i++) {
        rows[row_count] = (struct server_row){server_record_decode(json_array_get(servers, i)), i};
        row_count += rows[row_count].record.key != nullptr;
    }
    qsort(rows, row_count, sizeof *rows, compare_servers);
    json_t *totals = json_object();
    printf("Server List\n%sserver-address           key\n%s", rule, rule);
    for (size_t i = 0; i < row_count; i++) {
        const struct server_record *record = &rows[i].record;
        AUTO_FREE char *host = escape_text(record->host ? record->host : "None");
        AUTO_FREE char *address = format_string("%s:%d", host, record->port);
        AUTO_FREE char *key = escape_text(record->key);
        printf("%-21s    %s\n", address, key);
        /* TVM splits at a second colon too, and so never shows the queue of a key that has one. */
        const char *colon = strchr(record->key, ':');
        if (colon) {
            json_int_t total = json_integer_value(json_object_get(totals, colon + 1));
            json_object_set_new(totals, colon + 1, json_integer(total + 1));
        }
    }
    printf("%s\n", rule);
    return totals;
}

static void print_rule(int length)
{
    while (length-- > 0)
        putchar('-');
    putchar('\n');
}

static int print_queues(json_t *queues, const json_t *totals)
{
    AUTO_FREE struct queue_row *rows =
        check_allocation(calloc(json_object_size(queues) + 1, sizeof *rows));
    size_t row_count = 0;
    int key_width = 0;
    const char *name;
    json_t *queue;
    json_object_foreach (queues, name, queue) {
        struct queue_row *row = &rows[row_count++];
        row->key = name;
        key_width = MAX(key_width, get_text_width(name));
        if (json_unpack(queue, "{sI sI}", "free", &row->free_count, "pending",
                        &row->pending_count) < 0)
            return fail("the tracker's summary has an invalid queue for key '%s'", name);
    }
    qsort(rows, row_count, sizeof *rows, compare_queues);
    int rule_length = MAX(key_width, 3) + 24;
    puts("Queue Status");
    print_rule(rule_length);
    printf("%-*s   total  free  pending\n", key_width, "key");
    print_rule(rule_length);
    for (const struct queue_row *row = rows; row < rows + row_count; row++) {
        json_int_t total = json_integer_value(json_object_get(totals, row->key));
        AUTO_FREE char *key = escape_text(row->key);
        if (total || row->pending_count)
            printf("%s%*s   %-5lld  %-4lld  %-7lld\n", key, key_width - get_text_width(row->key),
                   "", total, row->free_count, row->pending_count);
    }
    print_rule(rule_length);
    putchar('\n');
    return 0;
}

int command_query(const struct arguments *arguments)
{
    struct endpoint tracker;
    if (select_tracker(&arguments->flags, &tracker) < 0)
        return get_request_exit_status();
    json_auto_t *reply =
        query_tracker(&tracker, arguments->flags.timeout, encode_summary_request());
    json_t *summary = json_array_get(reply, 1);
    json_t *servers, *queues;
    if (!reply)
        return -1;
    if (json_unpack(summary, "{so so}", "server_info", &servers, "queue_info", &queues) < 0)
        return fail("the tracker's summary lacks server_info or queue_info");
    printf("Tracker address %s:%d\n\n", tracker.host, tracker.port);
    json_auto_t *totals = print_servers(servers);
    return print_queues(queues, totals);
}
