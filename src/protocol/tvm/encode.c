/* Serializes values into a packet. */
#include "protocol/tvm/encode.h"

#include "base/error.h"

#define ADD(packet, type, value) packet_add_bytes(packet, &(type){value}, sizeof(type))

void packet_add_bytes(struct packet *packet, const void *data, size_t size)
{
    packet->is_out_of_memory |= buffer_try_append(&packet->head, data, size) < 0;
}

void packet_begin(struct packet *packet, enum packet_code code)
{
    *packet = (struct packet){};
    packet_add_bytes(packet, &(struct packet_header){.code = (int32_t)code},
                     sizeof(struct packet_header));
}

void packet_add_tensor(struct packet *packet, const struct remote_tensor *tensor)
{
    const DLTensor *descriptor = &tensor->descriptor;
    ADD(packet, uint64_t, tensor->handle);
    packet_add_bytes(packet, &descriptor->device, sizeof descriptor->device);
    ADD(packet, int32_t, descriptor->ndim);
    packet_add_bytes(packet, &descriptor->dtype, sizeof descriptor->dtype);
    packet_add_bytes(packet, descriptor->shape, (size_t)descriptor->ndim * sizeof(int64_t));
    ADD(packet, uint64_t, descriptor->byte_offset);
}

void packet_add_string(struct packet *packet, const char *text)
{
    ADD(packet, uint64_t, strlen(text));
    packet_add_bytes(packet, text, strlen(text));
}

/* Strings and bytes are sent in their raw form, which every release accepts. -1 if unsupported. */
static int get_wire_type(const struct value *value)
{
    switch (value->type) {
    case TYPE_SMALL_STRING:
    case TYPE_STRING:
        return TYPE_TEXT;
    case TYPE_SMALL_BYTES:
    case TYPE_BYTES:
        return TYPE_SPAN;
    case TYPE_OBJECT:
        return TAG_REMOTE_OBJECT;
    case TYPE_NONE ... TYPE_SPAN:
    case TYPE_FUNCTION:
    case TYPE_MODULE:
        return value->type;
    default:
        return -1;
    }
}

static struct span get_contents(const struct value *value)
{
    if (value->type == TYPE_TEXT)
        return (struct span){value->text, strlen(value->text)};
    if (value->type == TYPE_SMALL_STRING || value->type == TYPE_SMALL_BYTES)
        return (struct span){value->small, MIN(value->small_size, sizeof value->small)};
    return *value->span;
}

static void add_payload(struct packet *packet, const struct value *value, bool is_last)
{
    int type = get_wire_type(value);
    if (type == TYPE_DESCRIPTOR) {
        packet_add_tensor(packet, value->remote_tensor);
    } else if (type == TYPE_TEXT || type == TYPE_SPAN) {
        struct span contents = get_contents(value);
        ADD(packet, uint64_t, contents.size);
        if (is_last)
            packet->tail = contents;
        else
            packet_add_bytes(packet, contents.data, contents.size);
    } else if (type != TYPE_NONE) {
        if (type == TAG_REMOTE_OBJECT)
            ADD(packet, int32_t, type);
        ADD(packet, int64_t, type == TYPE_DTYPE ? (uint32_t)value->integer : value->integer);
    }
}

int packet_add_sequence(struct packet *packet, enum dialect dialect, const struct value *values,
                        int count)
{
    ADD(packet, int32_t, count);
    for (int i = 0; i < count; i++) {
        if (get_wire_type(&values[i]) < 0 ||
            (dialect == DIALECT_LEGACY && values[i].type == TYPE_OBJECT))
            return fail("a value of type %d cannot be sent", values[i].type);
        if (dialect == DIALECT_LEGACY)
            ADD(packet, int32_t, get_legacy_tag(get_wire_type(&values[i])));
    }
    for (int i = 0; i < count; i++) {
        if (dialect != DIALECT_LEGACY)
            ADD(packet, int32_t, get_wire_type(&values[i]));
        add_payload(packet, &values[i], i == count - 1);
    }
    return 0;
}

int packet_seal(struct packet *packet)
{
    if (packet->is_out_of_memory)
        return fail_with_code(ERROR_OUT_OF_MEMORY, "cannot encode a packet: out of memory");
    uint64_t length = buffer_size(&packet->head) - sizeof length + packet->tail.size;
    memcpy(buffer_data(&packet->head), &length, sizeof length);
    return 0;
}

int packet_send(struct packet *packet, int fd)
{
    if (packet_seal(packet) < 0 ||
        write_all(fd, buffer_data(&packet->head), buffer_size(&packet->head)) < 0)
        return -1;
    return write_all(fd, packet->tail.data, packet->tail.size);
}

void packet_clear(struct packet *packet)
{
    buffer_clear(&packet->head);
}
