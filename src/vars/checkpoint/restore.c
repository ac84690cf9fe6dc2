/* Selects a shard's variables and rows from checkpoint files. */
#include "vars/checkpoint/restore.h"

#include "base/error.h"
#include "vars/checkpoint/reader.h"
#include "vars/protocol/hash.h"

struct restoration {
    const struct state *state;
    struct shard_position position;
    struct store *store;
    struct relocation **relocations;
};

static struct relocation *find_relocation(struct relocation *relocations, const char *name)
{
    struct relocation *relocation;
    HASH_FIND_STR(relocations, name, relocation);
    return relocation;
}

static void record_relocation(struct relocation **relocations, const char *name, size_t shard_index)
{
    struct relocation *relocation = find_relocation(*relocations, name);
    if (!relocation) {
        relocation = NEW(struct relocation);
        relocation->name = copy_string(name);
        HASH_ADD_STR(*relocations, name, relocation);
    }
    relocation->shard_index = shard_index;
}

int relocations_check_name(struct relocation *relocations, const char *name)
{
    const struct relocation *relocation = find_relocation(relocations, name);
    return relocation ? fail("variable '%s' is in the checkpoint, and at this shard count it "
                             "belongs to shard %zu",
                             name, relocation->shard_index)
                      : 0;
}

void relocations_clear(struct relocation **relocations)
{
    struct relocation *relocation = *relocations, *next;
    HASH_CLEAR(hh, *relocations);
    for (; relocation; relocation = next) {
        next = relocation->hh.next;
        free(relocation->name);
        free(relocation);
    }
}

static bool is_resharded(const struct checkpoint_reader *reader, struct shard_position position)
{
    return reader->shard_count != position.count;
}

/* Moves this shard's rows to the start of the chunk, and returns their count. */
static ssize_t select_own_rows(const struct checkpoint_reader *reader,
                               struct shard_position position, char *rows, size_t size)
{
    size_t stride = reader->variable->table.stride, row_count = 0;
    for (const char *row = rows; row < rows + size; row += stride) {
        int64_t id = *(const int64_t *)row;
        if (get_shard_of_id(id, position.count) != position.index)
            continue;
        if (get_shard_of_id(id, reader->shard_count) != reader->shard_index)
            return fail(
                "row %jd of table '%s' was sent to a named endpoint, so resuming needs %zu shards",
                (intmax_t)id, reader->variable->name, reader->shard_count);
        memmove(rows + row_count++ * stride, row, stride);
    }
    return (ssize_t)row_count;
}

static int read_rows(struct checkpoint_reader *reader, struct table *table,
                     struct shard_position position)
{
    char *rows;
    ssize_t size;
    while ((size = checkpoint_reader_read_chunk(reader, &rows)) > 0) {
        ssize_t row_count = is_resharded(reader, position) && !reader->variable->is_pinned
                                ? select_own_rows(reader, position, rows, (size_t)size)
                                : size / (ssize_t)table->stride;
        if (row_count < 0 || table_append_rows(table, rows, (size_t)row_count) < 0)
            return -1;
    }
    return (int)size;
}

static int read_dense_contents(struct checkpoint_reader *reader, struct variable *variable)
{
    char *chunk;
    ssize_t size;
    for (size_t offset = 0; (size = checkpoint_reader_read_chunk(reader, &chunk)) > 0;
         offset += (size_t)size) {
        size_t value_size =
            offset < variable->size ? MIN((size_t)size, variable->size - offset) : 0;
        if (value_size > 0)
            memcpy(variable->value->data + offset, chunk, value_size);
        if (value_size < (size_t)size)
            memcpy(variable->optimizer_state->data + (offset + value_size - variable->size),
                   chunk + value_size, (size_t)size - value_size);
    }
    return (int)size;
}

static size_t get_target_shard(const struct checkpoint_reader *reader,
                               struct shard_position position)
{
    const struct variable *stored = reader->variable;
    if (!is_resharded(reader, position) || (stored->spec.is_table && !stored->is_pinned))
        return position.index;
    return stored->is_pinned ? reader->shard_index % position.count
                             : get_shard_of_name(stored->name, position.count);
}

static struct variable *create_restored_variable(const struct restoration *restoration,
                                                 struct variable *stored)
{
    struct variable *variable =
        store_create_variable(restoration->store, stored->name, &stored->spec);
    if (!variable)
        return nullptr;
    struct sequence_offsets offsets = variable_take_offsets(stored);
    variable_set_offsets(variable, &offsets);
    variable->rate = stored->rate;
    variable->update_count = stored->update_count;
    variable->is_pinned = stored->is_pinned;
    variable->declarer_rank = stored->declarer_rank;
    variable->declaration_step = restoration->state->step;
    return variable_allocate(variable) < 0 ? nullptr : variable;
}

static int restore_variable(const struct restoration *restoration, struct checkpoint_reader *reader)
{
    struct variable *stored = reader->variable;
    size_t target_shard = get_target_shard(reader, restoration->position);
    if (target_shard != restoration->position.index) {
        record_relocation(restoration->relocations, stored->name, target_shard);
        return 0;
    }
    struct variable *variable = store_find_variable(restoration->store, stored->name);
    if (variable && (!variable->spec.is_table || variable->is_pinned || stored->is_pinned ||
                     variable->table.stride != stored->table.stride))
        return fail("several shards have a separate variable '%s', so resuming needs %zu shards",
                    stored->name, reader->shard_count);
    if (!variable && !(variable = create_restored_variable(restoration, stored)))
        return -1;
    return variable->spec.is_table ? read_rows(reader, &variable->table, restoration->position)
                                   : read_dense_contents(reader, variable);
}

/* Returns whether the file was loaded unmodified. */
static int restore_file(const struct restoration *restoration, const struct catalog_entry *entry)
{
    AUTO_CHECKPOINT_READER reader;
    int status = checkpoint_reader_open(&reader, entry, restoration->state, true,
                                        restoration->store->on_progress);
    while (status >= 0 && (status = checkpoint_reader_advance(&reader)) > 0)
        status = restore_variable(restoration, &reader);
    return status < 0 ? -1 : !reader.is_behind && !is_resharded(&reader, restoration->position);
}

static bool is_file_needed(const struct state *state, int64_t source_shard,
                           struct shard_position position)
{
    return state->shard_count != (int64_t)position.count || source_shard == (int64_t)position.index;
}

int restore_check_files(const struct catalog *catalog, const struct state *state,
                        struct shard_position position)
{
    for (int64_t source = 0; source < state->shard_count; source++)
        if (is_file_needed(state, source, position) && !catalog_find_data(catalog, state, source))
            return fail("--checkpoint-dir lacks the file of shard %jd of %jd; to resume on another "
                        "number of shards, each needs the files of all",
                        (intmax_t)source, (intmax_t)state->shard_count);
    return 0;
}

int restore_state(const struct catalog *catalog, const struct state *state,
                  struct shard_position position, struct store *store,
                  struct relocation **relocations)
{
    struct restoration restoration = {state, position, store, relocations};
    store_clear(store);
    relocations_clear(relocations);
    int status = restore_check_files(catalog, state, position);
    for (int64_t source = 0; status >= 0 && source < state->shard_count; source++)
        if (is_file_needed(state, source, position))
            status = restore_file(&restoration, catalog_find_data(catalog, state, source));
    FOR_EACH_VARIABLE (store, variable)
        if (status >= 0 && table_build_index(&variable->table) < 0)
            status = -1;
    if (status < 0)
        store_clear(store);
    return status;
}
