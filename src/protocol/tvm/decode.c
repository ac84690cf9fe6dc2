/* Parses packet bodies, and checks every length against the packet's. */
#include "protocol/tvm/decode.h"

#include "base/error.h"

#define READ(reader, variable) packet_read(reader, &(variable), sizeof(variable))

struct allocation {
    struct allocation *next;
    max_align_t memory[];
};

static int read_from_memory(struct packet_reader *reader, void *data, size_t size)
{
    if (size > 0) {
        memcpy(data, reader->position, size);
        reader->position += size;
    }
    return 0;
}

struct packet_reader packet_reader_from_memory(const void *body, size_t size)
{
    return (struct packet_reader){.remaining = size, .read = read_from_memory, .position = body};
}

void *packet_reader_allocate(struct packet_reader *reader, uint64_t size)
{
    if (size > ARGUMENT_BYTES_MAX - reader->allocated_size)
        return fail_null("a packet's values are over the limit of 2 GiB");
    struct allocation *allocation = malloc(sizeof *allocation + (size_t)size);
    if (!allocation) {
        set_error_with_code(ERROR_OUT_OF_MEMORY,
                            "cannot allocate %ju bytes for a value: out of memory",
                            (uintmax_t)size);
        return nullptr;
    }
    reader->allocated_size += size;
    allocation->next = reader->allocations;
    reader->allocations = allocation;
    return allocation->memory;
}

void packet_reader_clear(struct packet_reader *reader)
{
    while (reader->allocations) {
        struct allocation *allocation = reader->allocations;
        reader->allocations = allocation->next;
        free(allocation);
    }
    reader->allocated_size = 0;
}

int packet_read(struct packet_reader *reader, void *data, size_t size)
{
    if (size > reader->remaining)
        return fail("a packet is shorter than its contents: %zu bytes expected, %ju left", size,
                    (uintmax_t)reader->remaining);
    reader->remaining -= size;
    return reader->read(reader, data, size);
}

static struct span *decode_span(struct packet_reader *reader, bool is_streamed)
{
    uint64_t size;
    if (READ(reader, size) < 0)
        return nullptr;
    if (size > reader->remaining || (is_streamed && size != reader->remaining))
        return fail_null("a string of %ju bytes does not fit its packet, which has %ju left",
                         (uintmax_t)size, (uintmax_t)reader->remaining);
    if (size != (size_t)size)
        return fail_null("%ju bytes are too many for a 32-bit server", (uintmax_t)size);
    struct span *span = packet_reader_allocate(reader, sizeof *span + (is_streamed ? 0 : size + 1));
    if (!span)
        return nullptr;
    char *data = is_streamed ? nullptr : (char *)(span + 1);
    *span = (struct span){data, (size_t)size};
    if (is_streamed)
        return span;
    data[size] = '\0';
    return packet_read(reader, data, span->size) < 0 ? nullptr : span;
}

struct span *decode_string(struct packet_reader *reader)
{
    return decode_span(reader, false);
}

struct remote_tensor *decode_tensor(struct packet_reader *reader)
{
    struct {
        uint64_t handle;
        DLDevice device;
        int32_t dimension_count;
        DLDataType dtype;
    } header;
    if (READ(reader, header) < 0)
        return nullptr;
    if (header.dimension_count < 0 || header.dimension_count > TENSOR_DIMENSIONS_MAX)
        return fail_null("a tensor's %d dimensions are outside the limit of %d",
                         header.dimension_count, TENSOR_DIMENSIONS_MAX);
    size_t shape_size = (size_t)header.dimension_count * sizeof(int64_t);
    struct remote_tensor *tensor = packet_reader_allocate(reader, sizeof *tensor + shape_size);
    if (!tensor)
        return nullptr;
    *tensor = (struct remote_tensor){{.device = header.device,
                                      .ndim = header.dimension_count,
                                      .dtype = header.dtype,
                                      .shape = (int64_t *)(tensor + 1)},
                                     header.handle};
    if (packet_read(reader, tensor->descriptor.shape, shape_size) < 0 ||
        READ(reader, tensor->descriptor.byte_offset) < 0)
        return nullptr;
    return tensor;
}

static int decode_text(struct packet_reader *reader, struct value *value)
{
    const struct span *span = decode_string(reader);
    *value = TEXT_VALUE(span ? span->data : nullptr);
    return span ? 0 : -1;
}

static int decode_bytes(struct packet_reader *reader, bool is_streamed, struct value *value)
{
    *value = (struct value){TYPE_SPAN, .span = decode_span(reader, is_streamed)};
    return value->span ? 0 : -1;
}

static int decode_value(struct packet_reader *reader, int type, bool is_streamed,
                        struct value *value)
{
    uint32_t inner_tag; /* duplicates the outer tag */
    *value = (struct value){type};
    switch (type) {
    case TYPE_NONE:
        return 0;
    case TYPE_INT ... TYPE_DEVICE:
    case TYPE_FUNCTION:
    case TYPE_MODULE:
        return READ(reader, value->integer);
    case TYPE_DESCRIPTOR:
        return (value->remote_tensor = decode_tensor(reader)) ? 0 : -1;
    case TYPE_TEXT:
        return decode_text(reader, value);
    case TYPE_SPAN:
        return decode_bytes(reader, is_streamed, value);
    case TYPE_SMALL_STRING:
    case TYPE_STRING:
        return READ(reader, inner_tag) < 0 ? -1 : decode_text(reader, value);
    case TYPE_SMALL_BYTES:
    case TYPE_BYTES:
        return READ(reader, inner_tag) < 0 ? -1 : decode_bytes(reader, is_streamed, value);
    case TYPE_OBJECT:
    case TAG_REMOTE_OBJECT:
        value->type = TYPE_OBJECT;
        return READ(reader, inner_tag) < 0 ? -1 : READ(reader, value->integer);
    default:
        return fail("a value has a type that the protocol does not carry");
    }
}

int decode_sequence(struct packet_reader *reader, enum dialect dialect, bool streams_last_bytes,
                    struct sequence *sequence)
{
    int32_t count;
    if (READ(reader, count) < 0)
        return -1;
    if (count < 0 || count > ARGUMENTS_MAX)
        return fail("%d arguments are outside the limit of %d", count, ARGUMENTS_MAX);
    struct value *values =
        packet_reader_allocate(reader, (size_t)count * (sizeof *values + sizeof(int32_t)));
    if (!values)
        return -1;
    *sequence = (struct sequence){values, count};
    int32_t *tags = (int32_t *)(values + count);
    bool is_legacy = dialect == DIALECT_LEGACY;
    if (is_legacy && packet_read(reader, tags, (size_t)count * sizeof *tags) < 0)
        return -1;
    for (int i = 0; i < count; i++) {
        if (!is_legacy && READ(reader, tags[i]) < 0)
            return -1;
        int type = is_legacy ? get_type_from_legacy_tag(tags[i]) : tags[i];
        if (decode_value(reader, type, streams_last_bytes && i == count - 1, &values[i]) < 0)
            return -1;
    }
    bool is_streamed =
        count > 0 && values[count - 1].type == TYPE_SPAN && !values[count - 1].span->data;
    if (!is_streamed && reader->remaining > 0)
        return fail("a packet is longer than its contents, by %ju bytes",
                    (uintmax_t)reader->remaining);
    return 0;
}
