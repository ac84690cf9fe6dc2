/*
 * The container format of a checkpoint: a magic number, then size-prefixed maps and raw bytes, then
 * a checksum. I/O is in chunks with progress reports, so a slow disk is not mistaken for a hang.
 */
#pragma once

#include "vars/protocol/messages.h"
#include "vars/store/table.h"

/* Precedes the payload of a change that the shard had accepted but not applied. */
struct change_record {
    const struct request *request;
    bool is_step_gradient; /* it awaits the end of the step, and not a commit */
    int64_t payload_size;
};

extern const struct schema change_record_schema;

struct file_writer {
    int fd;
    progress_callback *on_progress; /* may be nullptr */
    uint32_t checksum;
    off_t offset;
    size_t unsynced_size, sync_threshold;
};

/* These set errno on failure. */
int file_writer_begin(struct file_writer *writer, int fd, progress_callback *on_progress);
int file_writer_write(struct file_writer *writer, const void *data, size_t size);
int file_writer_write_struct(struct file_writer *writer, const struct schema *schema,
                             const void *value);
int file_writer_finish(struct file_writer *writer);

/* It uses pread(), so readers can share a descriptor, and a copy of the struct can read ahead. */
struct file_reader {
    int fd; /* borrowed */
    progress_callback *on_progress;
    uint32_t format_version, checksum;
    uint64_t offset, end_offset; /* the checksum is at the end offset */
};

int file_reader_begin(struct file_reader *reader, int fd, progress_callback *on_progress);
int file_reader_read(struct file_reader *reader, void *data, size_t size);
/* Returns a new map for codec_decode(). */
json_t *file_reader_read_map(struct file_reader *reader);
/* Reads the first map into *part, which is to be cleared even after a failure. */
int file_reader_read_part(struct file_reader *reader, struct part *part);
/* Reads the rest of the file, and verifies the checksum. */
int file_reader_verify(struct file_reader *reader);

static inline uint64_t file_reader_get_remaining_size(const struct file_reader *reader)
{
    return reader->end_offset - reader->offset;
}
