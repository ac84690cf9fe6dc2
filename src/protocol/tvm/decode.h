/* Decodes the body of a request or a reply, in either dialect. Handles are not resolved. */
#pragma once

#include "protocol/tvm/dialect.h"

enum { ARGUMENTS_MAX = 4096, TENSOR_DIMENSIONS_MAX = 64, ARGUMENT_BYTES_MAX = INT32_MAX };

/* The source of one packet's body. It owns all that is decoded, until packet_reader_clear(). */
struct packet_reader {
    uint64_t remaining; /* unread bytes; during `read`, those after the requested ones */
    int (*read)(struct packet_reader *reader, void *data, size_t size); /* exactly `size` bytes */
    const char *position; /* for a reader from memory */
    struct allocation *allocations;
    uint64_t allocated_size;
};

#define AUTO_PACKET_READER __attribute__((cleanup(packet_reader_clear))) struct packet_reader

/* Borrows the body. */
struct packet_reader packet_reader_from_memory(const void *body, size_t size);
/* Memory with the lifetime of the decoded values. It counts toward ARGUMENT_BYTES_MAX. */
void *packet_reader_allocate(struct packet_reader *reader, uint64_t size);
/* Frees the decoded values. The reader stays usable. */
void packet_reader_clear(struct packet_reader *reader);

/* Fails if the body has fewer than `size` unread bytes. */
int packet_read(struct packet_reader *reader, void *data, size_t size);
/* The data is NUL-terminated. */
struct span *decode_string(struct packet_reader *reader);
struct remote_tensor *decode_tensor(struct packet_reader *reader);

/*
 * Strings are TYPE_TEXT and bytes TYPE_SPAN. A TYPE_DESCRIPTOR has `remote_tensor`, and an object,
 * function or module has its handle in `integer`.
 */
struct sequence {
    struct value *values;
    int count;
};

/*
 * The sequence must fill the rest of the body. With `streams_last_bytes`, the contents of a final
 * bytes value are left unread, and its span has nullptr for `data`.
 */
int decode_sequence(struct packet_reader *reader, enum dialect dialect, bool streams_last_bytes,
                    struct sequence *sequence);
