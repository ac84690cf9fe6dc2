/* Exports and restores a checkpoint. The checksum is appended here, so that mutations pass it. */
#include "fuzz.h"

#include "os/memory.h"
#include "vars/checkpoint/restore.h"
#include "vars/checkpoint/safetensors.h"

#include <zlib.h>

/* Reads the file for a state that replays its pending changes, as the file of every shard. */
static void read_as_every_shard(int fd, const struct state *stored, size_t new_shard_count)
{
    struct state state = {stored->job, stored->save, stored->shard_count, 2, {(int64_t[]){9}, 1}};
    struct catalog_entry entries[2];
    for (int i = 0; i < 2; i++)
        entries[i] = (struct catalog_entry){{state, i, .path = "checkpoint"},
                                            .data_entry = &entries[i],
                                            .fd = fd,
                                            .next = i ? nullptr : &entries[1]};
    struct catalog catalog = {.entries = entries};
    AUTO_CLOSE int export_fd = create_memory_file("export", 0);
    safetensors_write(export_fd, &catalog, &state);

    struct budget budget = {MIB(1)};
    struct store store = {&budget};
    struct relocation *relocations = nullptr;
    restore_state(&catalog, &state, (struct shard_position){0, new_shard_count}, &store,
                  &relocations);
    FOR_EACH_VARIABLE (&store, variable)
        if (variable->spec.is_table && table_reserve_rows(&variable->table, 1) == 0) {
            variable_add_row(variable, -5);
            table_release_rows(&variable->table, variable->table.reserved_row_count);
        }
    store_clear(&store);
    relocations_clear(&relocations);
    if (budget.used != 0)
        abort();
}

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    uint32_t checksum = (uint32_t)crc32_z(0, (const Bytef *)data, size);
    AUTO_CLOSE int fd = create_memory_file("checkpoint", 0);
    if (write_all(fd, data, size) < 0 || write_all(fd, &checksum, sizeof checksum) < 0)
        abort();
    struct file_reader reader;
    struct part part = {};
    if (file_reader_begin(&reader, fd, nullptr) == 0 &&
        file_reader_read_part(&reader, &part) == 0 && part.state.shard_count >= 1 &&
        part.state.shard_count <= 2)
        read_as_every_shard(fd, &part.state, 1 + size % 2);
    codec_clear(&part_schema, &part);
    return 0;
}
