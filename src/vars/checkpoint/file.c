/* Writes and reads a checkpoint's bytes. */
#include "vars/checkpoint/file.h"

#include "base/error.h"
#include "os/writeback.h"
#include "protocol/message.h"

#include <fcntl.h>
#include <libdeflate.h>
#include <sys/stat.h>

constexpr size_t CHUNK_SIZE = KIB(256);
constexpr size_t SYNC_THRESHOLD_MAX = MIB(64);
constexpr double SYNC_SECONDS = 0.1;
constexpr uint32_t FORMAT_VERSION = 2;
static const char MAGIC[16] = "rpcstack vars\n\0";

#define AT(member) offsetof(struct change_record, member)
static const struct field change_record_fields[] = {
    {"change", AT(request), FIELD_STRUCT, .schema = &request_schema},
    {"of_step", AT(is_step_gradient), FIELD_BOOLEAN, FIELD_ALWAYS_ENCODED},
    {"size", AT(payload_size), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
};
const struct schema change_record_schema =
    DEFINE_SCHEMA(struct change_record, change_record_fields);

/* fdatasync() blocks progress reports, so the threshold adapts to keep each near SYNC_SECONDS. */
static int sync_if_due(struct file_writer *writer)
{
    if (writer->unsynced_size < writer->sync_threshold)
        return 0;
    double start_time = get_monotonic_seconds();
    if (fdatasync(writer->fd) < 0)
        return -1;
    writer->unsynced_size = 0;
    writer->sync_threshold = get_monotonic_seconds() - start_time < SYNC_SECONDS
                                 ? MIN(2 * writer->sync_threshold, SYNC_THRESHOLD_MAX)
                                 : MAX(writer->sync_threshold / 2, CHUNK_SIZE);
    return 0;
}

int file_writer_write(struct file_writer *writer, const void *data, size_t size)
{
    for (size_t offset = 0; offset < size; offset += CHUNK_SIZE) {
        const char *chunk = (const char *)data + offset;
        size_t chunk_size = MIN(CHUNK_SIZE, size - offset);
        writer->checksum = libdeflate_crc32(writer->checksum, chunk, chunk_size);
        writer->unsynced_size += chunk_size;
        if (write_all(writer->fd, chunk, chunk_size) < 0 || sync_if_due(writer) < 0)
            return -1;
        start_writeback(writer->fd, writer->offset, chunk_size);
        writer->offset += (off_t)chunk_size;
        if (writer->on_progress)
            writer->on_progress();
    }
    return 0;
}

int file_writer_begin(struct file_writer *writer, int fd, progress_callback *on_progress)
{
    *writer = (struct file_writer){fd, on_progress, .sync_threshold = 4 * CHUNK_SIZE};
    if (file_writer_write(writer, MAGIC, sizeof MAGIC) < 0)
        return -1;
    return file_writer_write(writer, &FORMAT_VERSION, sizeof FORMAT_VERSION);
}

int file_writer_write_struct(struct file_writer *writer, const struct schema *schema,
                             const void *value)
{
    struct buffer frame = {};
    int status = codec_encode(schema, value, &frame);
    if (status == 0)
        status = file_writer_write(writer, buffer_data(&frame), buffer_size(&frame));
    buffer_clear(&frame);
    return status;
}

int file_writer_finish(struct file_writer *writer)
{
    return file_writer_write(writer, &(uint32_t){writer->checksum}, sizeof(uint32_t));
}

int file_reader_read(struct file_reader *reader, void *data, size_t size)
{
    bool is_truncated = size > file_reader_get_remaining_size(reader);
    for (size_t offset = 0; !is_truncated && offset < size;) {
        char *chunk = (char *)data + offset;
        ssize_t bytes_read =
            pread(reader->fd, chunk, MIN(CHUNK_SIZE, size - offset), (off_t)reader->offset);
        if (bytes_read < 0)
            return fail("%m");
        is_truncated = bytes_read == 0;
        reader->checksum = libdeflate_crc32(reader->checksum, chunk, (size_t)bytes_read);
        reader->offset += (size_t)bytes_read;
        offset += (size_t)bytes_read;
        if (reader->on_progress)
            reader->on_progress();
    }
    return is_truncated
               ? fail_with_code(ERROR_CORRUPT_FILE, "the file is damaged: unexpected end of file")
               : 0;
}

int file_reader_begin(struct file_reader *reader, int fd, progress_callback *on_progress)
{
    char magic[sizeof MAGIC];
    struct stat status;
    *reader = (struct file_reader){fd, on_progress};
    if (fstat(fd, &status) < 0)
        return fail("%m");
    posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    reader->end_offset = (uint64_t)MAX(status.st_size - (off_t)sizeof(uint32_t), 0);
    if (file_reader_read(reader, magic, sizeof magic) < 0 ||
        memcmp(magic, MAGIC, sizeof magic) != 0 ||
        file_reader_read(reader, &reader->format_version, sizeof reader->format_version) < 0)
        return fail_with_code(ERROR_CORRUPT_FILE, "the file is damaged, or is not a checkpoint");
    if (reader->format_version >= 1 && reader->format_version <= FORMAT_VERSION)
        return 0;
    if (file_reader_verify(reader) < 0)
        return -1;
    return fail("the file has format %u, but this rpcstack reads formats up to %u",
                reader->format_version, FORMAT_VERSION);
}

json_t *file_reader_read_map(struct file_reader *reader)
{
    uint32_t size;
    if (file_reader_read(reader, &size, sizeof size) < 0)
        return nullptr;
    if (size == 0 || size > 2 * VARS_HEADER_MAX) {
        set_error_with_code(ERROR_CORRUPT_FILE, "the file is damaged: invalid header size %u",
                            size);
        return nullptr;
    }
    AUTO_FREE char *bytes = check_allocation(malloc(size));
    if (file_reader_read(reader, bytes, size) < 0)
        return nullptr;
    json_t *map = message_decode(bytes, size);
    if (!map)
        set_error_with_code(ERROR_CORRUPT_FILE, "the file is damaged: %s", get_error_message());
    return map;
}

int file_reader_read_part(struct file_reader *reader, struct part *part)
{
    json_auto_t *map = file_reader_read_map(reader);
    if (!map || codec_decode(&part_schema, map, part) < 0)
        return -1;
    if (reader->format_version == 1) /* it identified a save by its step */
        part->state.save = part->state.step;
    return 0;
}

int file_reader_verify(struct file_reader *reader)
{
    AUTO_FREE char *chunk = check_allocation(malloc(CHUNK_SIZE));
    for (uint64_t size; (size = file_reader_get_remaining_size(reader)) > 0;)
        if (file_reader_read(reader, chunk, (size_t)MIN(CHUNK_SIZE, size)) < 0)
            return -1;
    uint32_t stored_checksum;
    if (pread(reader->fd, &stored_checksum, sizeof stored_checksum, (off_t)reader->end_offset) !=
            sizeof stored_checksum ||
        stored_checksum != reader->checksum)
        return fail_with_code(ERROR_CORRUPT_FILE, "the file is damaged: checksum mismatch");
    return 0;
}
