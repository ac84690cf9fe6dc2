/* Serializes a shard's pending changes and variables. */
#include "vars/checkpoint/writer.h"

#include "vars/checkpoint/file.h"

static int write_change(struct file_writer *writer, const struct change *change,
                        bool is_step_gradient)
{
    struct change_record record = {&change->request, is_step_gradient,
                                   (int64_t)change->payload_size};
    if (file_writer_write_struct(writer, &change_record_schema, &record) < 0)
        return -1;
    return change->block ? file_writer_write(writer, change->block->data, change->payload_size) : 0;
}

static int write_variable(struct file_writer *writer, const struct variable *variable)
{
    const struct table *table = &variable->table;
    struct variable_record record = variable_get_record(variable);
    if (file_writer_write_struct(writer, &variable_record_schema, &record) < 0)
        return -1;
    if (variable->spec.is_table)
        return file_writer_write(writer, table->rows, table->row_count * table->stride);
    if (file_writer_write(writer, variable->value->data, variable->size) < 0)
        return -1;
    return file_writer_write(writer, variable->optimizer_state->data,
                             variable->optimizer_state->size);
}

int checkpoint_write(int fd, const struct snapshot *snapshot)
{
    struct file_writer writer;
    if (file_writer_begin(&writer, fd, snapshot->store->on_progress) < 0 ||
        file_writer_write_struct(&writer, &part_schema, &snapshot->part) < 0)
        return -1;
    for (size_t i = 0; i < snapshot->change_count; i++)
        if (write_change(&writer, snapshot->changes[i], i >= snapshot->part.prepared_ranks.count) <
            0)
            return -1;
    if (!snapshot->part.same_as)
        FOR_EACH_VARIABLE (snapshot->store, variable)
            if (write_variable(&writer, variable) < 0)
                return -1;
    return file_writer_finish(&writer);
}
