/* Reads the variable protocol's headers and payloads from a socket, without blocking. */
#pragma once

#include "base/util.h"

#include <jansson.h>

/* After IO_BLOCKED, repeat the same call when the socket is ready. */
enum io_status { IO_FAILED = -1, IO_BLOCKED, IO_DONE };

/* Initialize `fd`, and leave the rest zero. */
struct frame_reader {
    int fd;
    bool is_disconnected; /* any other IO_FAILED sets the error message */
    bool is_drained;      /* the last read emptied the socket, so the next would return EAGAIN */
    uint64_t bytes_read;  /* of the current header or payload */
    uint32_t header_size;
    char *header;
    size_t buffer_start, buffer_end;
    char buffer[KIB(4)]; /* for reading ahead */
};

/* *header becomes a new map for codec_decode(). */
enum io_status frame_reader_read_header(struct frame_reader *reader, size_t max_size,
                                        json_t **header);
/* Discards the bytes if `data` is nullptr. */
enum io_status frame_reader_read_payload(struct frame_reader *reader, char *data, uint64_t size);
void frame_reader_close(struct frame_reader *reader);

/* If true, there is input although the socket may never become readable. */
static inline bool frame_reader_has_buffered_input(const struct frame_reader *reader)
{
    return reader->buffer_start < reader->buffer_end;
}
