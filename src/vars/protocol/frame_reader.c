/* Accumulates a header, and then its payload. */
#include "vars/protocol/frame_reader.h"

#include "base/error.h"
#include "protocol/message.h"

#include <errno.h>
#include <sys/socket.h>

static void consume_buffer(struct frame_reader *reader, char *data, uint64_t size)
{
    size_t chunk_size =
        (size_t)MIN(size - reader->bytes_read, reader->buffer_end - reader->buffer_start);
    if (data)
        memcpy(data + reader->bytes_read, reader->buffer + reader->buffer_start, chunk_size);
    reader->buffer_start += chunk_size;
    reader->bytes_read += chunk_size;
}

/* One call reads the requested bytes into `data`, and the bytes after them into the buffer. */
static enum io_status read_socket(struct frame_reader *reader, char *data, uint64_t size)
{
    static char discarded[KIB(64)];
    uint64_t remaining_size = size - reader->bytes_read;
    size_t chunk_size = (size_t)MIN(remaining_size, data ? MIB(64) : sizeof discarded);
    struct iovec vectors[] = {{data ? data + reader->bytes_read : discarded, chunk_size},
                              {reader->buffer, sizeof reader->buffer}};
    struct msghdr message = {.msg_iov = vectors,
                             .msg_iovlen = chunk_size == remaining_size ? 2 : 1};
    ssize_t received_size = recvmsg(reader->fd, &message, MSG_DONTWAIT);
    if (received_size <= 0) {
        reader->is_disconnected = received_size == 0 || errno != EAGAIN;
        return reader->is_disconnected ? IO_FAILED : IO_BLOCKED;
    }
    reader->bytes_read += MIN((size_t)received_size, chunk_size);
    reader->buffer_start = 0;
    reader->buffer_end = (size_t)received_size - MIN((size_t)received_size, chunk_size);
    reader->is_drained = reader->bytes_read == size && reader->buffer_end < sizeof reader->buffer;
    return reader->bytes_read == size ? IO_DONE : IO_BLOCKED;
}

enum io_status frame_reader_read_payload(struct frame_reader *reader, char *data, uint64_t size)
{
    enum io_status status = IO_DONE;
    consume_buffer(reader, data, size);
    if (reader->bytes_read < size && reader->is_drained) {
        reader->is_drained = false;
        return IO_BLOCKED;
    }
    if (reader->bytes_read < size)
        status = read_socket(reader, data, size);
    if (status == IO_DONE)
        reader->bytes_read = 0;
    return status;
}

enum io_status frame_reader_read_header(struct frame_reader *reader, size_t max_size,
                                        json_t **header)
{
    enum io_status status;
    if (!reader->header) {
        status = frame_reader_read_payload(reader, (char *)&reader->header_size, sizeof(uint32_t));
        if (status != IO_DONE)
            return status;
        if (reader->header_size == 0 || reader->header_size > max_size)
            return fail("header size %u is outside the limits of 1 to %zu bytes",
                        reader->header_size, max_size);
        if (!(reader->header = malloc(reader->header_size)))
            return fail_out_of_memory();
    }
    status = frame_reader_read_payload(reader, reader->header, reader->header_size);
    if (status != IO_DONE)
        return status;
    *header = message_decode(reader->header, reader->header_size);
    free(reader->header);
    reader->header = nullptr;
    return *header ? IO_DONE : IO_FAILED;
}

void frame_reader_close(struct frame_reader *reader)
{
    close_fd(&reader->fd);
    free(reader->header);
    reader->header = nullptr;
}
