/* Iterates over a checkpoint's variables, and replays its pending changes. */
#include "vars/checkpoint/reader.h"

#include "base/error.h"
#include "vars/protocol/hash.h"
#include "vars/store/apply.h"
#include "vars/store/gradients.h"

#include <math.h>
#include <utlist.h>

constexpr size_t CHUNK_SIZE = KIB(256); /* it stays in the cache from the read to its last use */

struct pending_change {
    struct change_record record;
    char *payload;
    struct change *change; /* while its variable is being replayed */
    struct pending_change *prev, *next;
};

/* The pending changes to one variable, in the order of the file. */
struct replay_queue {
    char *name;
    struct pending_change *changes;
    UT_hash_handle hh;
};

/* Corruption can cause any error, so a checksum mismatch replaces the original one. */
static int wrap_file_error(const struct checkpoint_reader *reader)
{
    AUTO_FREE char *original_error = copy_string(get_error_message());
    struct file_reader file;
    bool is_corrupt =
        reader->fd >= 0 && (file_reader_begin(&file, reader->fd, reader->store.on_progress) < 0 ||
                            file_reader_verify(&file) < 0);
    return wrap_error("%s: %s", reader->path, is_corrupt ? get_error_message() : original_error);
}

static void free_pending_change(struct pending_change *pending)
{
    change_discard(pending->change);
    codec_clear(&change_record_schema, &pending->record);
    free(pending->payload);
    free(pending);
}

static void remove_replay_queue(struct checkpoint_reader *reader, struct replay_queue *queue)
{
    struct pending_change *pending, *next;
    HASH_DEL(reader->replay_queues, queue);
    DL_FOREACH_SAFE (queue->changes, pending, next)
        free_pending_change(pending);
    free(queue->name);
    free(queue);
}

static struct replay_queue *find_replay_queue(const struct checkpoint_reader *reader,
                                              const char *name)
{
    struct replay_queue *queue;
    HASH_FIND_STR(reader->replay_queues, name, queue);
    return queue;
}

static void enqueue_for_replay(struct checkpoint_reader *reader, struct pending_change *pending)
{
    const char *name = pending->record.request->name;
    struct replay_queue *queue = find_replay_queue(reader, name);
    if (!queue) {
        queue = NEW(struct replay_queue);
        queue->name = copy_string(name);
        HASH_ADD_STR(reader->replay_queues, name, queue);
    }
    DL_APPEND(queue->changes, pending);
}

/* Returns 1, or 0 if the map is a variable's record. */
static int read_pending_change(struct checkpoint_reader *reader, const json_t *map,
                               struct pending_change *pending)
{
    const struct change_record *record = &pending->record;
    if (codec_decode(&change_record_schema, map, &pending->record) < 0)
        return -1;
    if (!record->request)
        return 0;
    if (check_variable_name(record->request->name) < 0)
        return -1;
    if ((uint64_t)record->payload_size >
        MIN(file_reader_get_remaining_size(&reader->file), SIZE_MAX / 2))
        return fail("the file ends within a change to variable '%s'", record->request->name);
    if (!(pending->payload = malloc((size_t)record->payload_size + 1)))
        return fail_out_of_memory();
    return file_reader_read(&reader->file, pending->payload, (size_t)record->payload_size) < 0 ? -1
                                                                                               : 1;
}

static bool needs_replay(const struct change_record *record, const struct state *applied,
                         const struct state *target)
{
    size_t rank = (size_t)record->request->rank;
    return is_same_save(applied, target) &&
           (record->is_step_gradient
                ? applied->step < target->step
                : get_commit_count(applied, rank) < get_commit_count(target, rank));
}

static int read_pending_changes(struct checkpoint_reader *reader, const struct state *applied,
                                const struct state *target)
{
    while (file_reader_get_remaining_size(&reader->file) > 0) {
        json_auto_t *map = file_reader_read_map(&reader->file);
        if (!map)
            return -1;
        struct pending_change *pending = NEW(struct pending_change);
        int status = read_pending_change(reader, map, pending);
        if (status > 0 && needs_replay(&pending->record, applied, target))
            enqueue_for_replay(reader, pending);
        else
            free_pending_change(pending);
        if (status <= 0) {
            reader->next_map = json_incref(map);
            return status;
        }
    }
    return 0;
}

int checkpoint_reader_open(struct checkpoint_reader *reader, const struct catalog_entry *entry,
                           const struct state *state, bool reads_contents,
                           progress_callback *on_progress)
{
    *reader = (struct checkpoint_reader){
        .path = entry->part.path,
        .fd = catalog_open_entry(entry),
        .reads_contents = reads_contents,
        .budget.limit = SIZE_MAX / 2, /* the file's size bounds what a replay allocates */
        .store = {&reader->budget, on_progress},
    };
    struct part part = {};
    bool has_failed = reader->fd < 0 ||
                      file_reader_begin(&reader->file, reader->fd, on_progress) < 0 ||
                      file_reader_read_part(&reader->file, &part) < 0 ||
                      read_pending_changes(reader, &part.state, state) < 0;
    reader->shard_index = (size_t)part.shard_index;
    reader->shard_count = MAX((size_t)part.state.shard_count, 1);
    reader->trainer_count = MAX((size_t)part.ready_count, 1);
    reader->is_behind = reader->replay_queues || part.state.step != state->step;
    codec_clear(&part_schema, &part);
    return has_failed ? wrap_file_error(reader) : 0;
}

void checkpoint_reader_close(struct checkpoint_reader *reader)
{
    while (reader->replay_queues)
        remove_replay_queue(reader, reader->replay_queues);
    store_clear(&reader->store);
    json_decref(reader->next_map);
    free(reader->buffer);
    close_fd(&reader->fd);
}

static size_t get_chunk_capacity(const struct variable *variable)
{
    size_t stride = variable->table.stride;
    return variable->spec.is_table ? MAX(CHUNK_SIZE / stride, 1) * stride : CHUNK_SIZE;
}

static ssize_t read_file_chunk(struct checkpoint_reader *reader)
{
    size_t size = (size_t)MIN(get_chunk_capacity(reader->variable), reader->unread_size);
    reader->unread_size -= size;
    return file_reader_read(&reader->file, reader->buffer, size) < 0 ? -1 : (ssize_t)size;
}

static int64_t find_stored_row(const struct table *table, const char *stored_row)
{
    int64_t index;
    table_find_rows(table, (const int64_t *)stored_row, 1, &index);
    return index;
}

/* The table has only the rows that the changes modify. This fills them from the file. */
static int load_modified_rows(struct checkpoint_reader *reader)
{
    struct table *table = &reader->variable->table;
    struct checkpoint_reader lookahead = *reader;
    reader->row_count += table->row_count;
    ssize_t size;
    while ((size = read_file_chunk(&lookahead)) > 0)
        for (const char *row = reader->buffer; row < reader->buffer + size; row += table->stride) {
            int64_t index = find_stored_row(table, row);
            if (index != NO_ROW) {
                memcpy(table_get_row(table, index) - sizeof(int64_t), row, table->stride);
                reader->row_count--;
            }
        }
    return (int)size;
}

static int load_dense_variable(struct checkpoint_reader *reader)
{
    struct variable *variable = reader->variable;
    reader->unread_size = 0;
    if (variable_allocate(variable) < 0 ||
        file_reader_read(&reader->file, variable->value->data, variable->size) < 0)
        return -1;
    return file_reader_read(&reader->file, variable->optimizer_state->data,
                            variable->optimizer_state->size);
}

static int prepare_replay(struct checkpoint_reader *reader, struct pending_change *pending)
{
    struct request *request = (struct request *)pending->record.request;
    request->payload_size = pending->record.payload_size;
    struct change *change = pending->change = change_create(&reader->store, request);
    if (!change)
        return -1;
    if (change->block)
        memcpy(change->block->data, pending->payload, change->payload_size);
    if (change_reserve_rows(change) < 0)
        return -1;
    change_add_rows(change);
    return 0;
}

static int replay_changes(struct checkpoint_reader *reader, struct replay_queue *queue)
{
    struct pending_change *pending;
    DL_FOREACH (queue->changes, pending)
        if (prepare_replay(reader, pending) < 0)
            return -1;
    if ((reader->variable->spec.is_table ? load_modified_rows : load_dense_variable)(reader) < 0)
        return -1;
    DL_FOREACH (queue->changes, pending) {
        struct change *change = pending->change;
        pending->change = nullptr;
        if (pending->record.is_step_gradient && change->request.operation == OPERATION_SEND)
            store_add_gradient(&reader->store, change);
        else
            store_apply_change(&reader->store, change); /* a failure matches the other shards' */
    }
    store_apply_gradients(&reader->store, reader->trainer_count);
    remove_replay_queue(reader, queue);
    return 0;
}

/* Moves the offsets out of the record. */
static int begin_variable(struct checkpoint_reader *reader, struct variable_record *record)
{
    struct variable *variable = reader->variable =
        store_create_variable(&reader->store, record->name, record->spec);
    if (!variable)
        return -1;
    bool is_table = variable->spec.is_table;
    variable_set_offsets(variable, &record->offsets);
    variable->update_count = MIN(MAX(record->update_count, 0), INT64_MAX / 2);
    variable->declarer_rank = (size_t)record->declarer_rank;
    variable->rate = isnan(record->rate) ? variable->spec.rate : record->rate;
    variable->job.rate_order = record->rate_order;
    variable->job.rate_setter_rank = (size_t)record->rate_setter_rank;
    variable->is_pinned = record->is_pinned;
    if (reader->file.format_version == 1 && !is_table)
        variable->is_pinned =
            get_shard_of_name(variable->name, reader->shard_count) != reader->shard_index;
    reader->row_count = is_table ? (uint64_t)record->row_count : 0;
    reader->unread_size =
        is_table ? reader->row_count * variable->table.stride
                 : variable->size * (1 + get_optimizer_state_count(variable->spec.rule));
    if (reader->row_count > INT32_MAX ||
        reader->unread_size > file_reader_get_remaining_size(&reader->file))
        return fail("the file ends within variable '%s'", variable->name);
    reader->buffer = check_allocation(realloc(reader->buffer, get_chunk_capacity(variable)));
    struct replay_queue *queue = find_replay_queue(reader, variable->name);
    reader->is_replayed = queue != nullptr;
    return queue && replay_changes(reader, queue) < 0 ? -1 : 1;
}

static int begin_stored_variable(struct checkpoint_reader *reader)
{
    json_auto_t *map = reader->next_map ? reader->next_map : file_reader_read_map(&reader->file);
    reader->next_map = nullptr;
    struct variable_record record = {.rate = NAN}; /* format 1 has no rate */
    int status = map && codec_decode(&variable_record_schema, map, &record) == 0
                     ? begin_variable(reader, &record)
                     : -1;
    codec_clear(&variable_record_schema, &record);
    return status;
}

/* Changes to a variable that the file lacks declare it, or set a rate on another shard. */
static int begin_declared_variable(struct checkpoint_reader *reader)
{
    for (struct replay_queue *queue; (queue = reader->replay_queues);
         remove_replay_queue(reader, queue)) {
        const struct pending_change *pending;
        DL_FOREACH (queue->changes, pending) {
            const struct request *request = pending->record.request;
            if (request->spec)
                return begin_variable(
                    reader, &(struct variable_record){request->name, request->spec, .rate = NAN,
                                                      .is_pinned = request->is_pinned});
        }
    }
    return 0;
}

static int advance_to_next_variable(struct checkpoint_reader *reader)
{
    while (reader->reads_contents && reader->unread_size > 0)
        if (read_file_chunk(reader) < 0)
            return -1;
    reader->file.offset += reader->unread_size;
    store_clear(&reader->store);
    reader->variable = nullptr;
    reader->unread_size = reader->memory_offset = 0;
    if (reader->next_map || file_reader_get_remaining_size(&reader->file) > 0)
        return begin_stored_variable(reader);
    int status = begin_declared_variable(reader);
    return status == 0 && reader->reads_contents ? file_reader_verify(&reader->file) : status;
}

int checkpoint_reader_advance(struct checkpoint_reader *reader)
{
    int status = advance_to_next_variable(reader);
    return status < 0 ? wrap_file_error(reader) : status;
}

/* Compacts the buffer, and returns the size of the rows that remain. */
static size_t remove_modified_rows(struct checkpoint_reader *reader, size_t size)
{
    const struct table *table = &reader->variable->table;
    char *end = reader->buffer;
    for (const char *row = reader->buffer; row < reader->buffer + size; row += table->stride)
        if (find_stored_row(table, row) == NO_ROW)
            end = (char *)memmove(end, row, table->stride) + table->stride;
    return (size_t)(end - reader->buffer);
}

static size_t read_memory_chunk(struct checkpoint_reader *reader)
{
    const struct variable *variable = reader->variable;
    const char *region = variable->table.rows;
    size_t offset = reader->memory_offset,
           region_size = variable->table.row_count * variable->table.stride;
    if (!variable->spec.is_table) {
        bool is_in_value = offset < variable->size;
        region = is_in_value ? variable->value->data : variable->optimizer_state->data;
        region_size = is_in_value ? variable->size : variable->optimizer_state->size;
        offset -= is_in_value ? 0 : variable->size;
    }
    size_t size = MIN(get_chunk_capacity(variable), region_size - offset);
    if (size > 0)
        memcpy(reader->buffer, region + offset, size);
    reader->memory_offset += size;
    return size;
}

ssize_t checkpoint_reader_read_chunk(struct checkpoint_reader *reader, char **chunk)
{
    *chunk = reader->buffer;
    while (reader->unread_size > 0) {
        ssize_t size = read_file_chunk(reader);
        if (size < 0)
            return wrap_file_error(reader);
        if (!reader->is_replayed ||
            (size = (ssize_t)remove_modified_rows(reader, (size_t)size)) > 0)
            return size;
    }
    return reader->is_replayed ? (ssize_t)read_memory_chunk(reader) : 0;
}
