/* Converts between msgpack and Jansson's values. */
#include "protocol/message.h"

#include "base/error.h"

#include <errno.h>
#include <msgpack.h>
#include <sys/socket.h>

struct output {
    struct buffer *bytes;
    bool failed;
};

static int append_output(void *context, const char *data, size_t size)
{
    struct output *output = context;
    output->failed |= buffer_try_append(output->bytes, data, size) < 0;
    return 0;
}

static void pack_value(msgpack_packer *packer, const json_t *value)
{
    const char *key;
    json_t *item;
    size_t index;
    switch (json_typeof(value)) {
    case JSON_OBJECT:
        msgpack_pack_map(packer, json_object_size(value));
        json_object_foreach ((json_t *)value, key, item) {
            msgpack_pack_str_with_body(packer, key, strlen(key));
            pack_value(packer, item);
        }
        break;
    case JSON_ARRAY:
        msgpack_pack_array(packer, json_array_size(value));
        json_array_foreach (value, index, item)
            pack_value(packer, item);
        break;
    case JSON_STRING:
        msgpack_pack_str_with_body(packer, json_string_value(value), json_string_length(value));
        break;
    case JSON_INTEGER:
        msgpack_pack_int64(packer, json_integer_value(value));
        break;
    case JSON_REAL:
        msgpack_pack_double(packer, json_real_value(value));
        break;
    case JSON_TRUE:
        msgpack_pack_true(packer);
        break;
    case JSON_FALSE:
        msgpack_pack_false(packer);
        break;
    case JSON_NULL:
        msgpack_pack_nil(packer);
        break;
    }
}

int message_try_frame(const json_t *message, struct buffer *bytes)
{
    size_t start = buffer_size(bytes);
    uint32_t size = 0;
    struct output output = {bytes, buffer_try_append(bytes, &size, sizeof size) < 0};
    msgpack_packer packer;
    msgpack_packer_init(&packer, &output, append_output);
    pack_value(&packer, message);
    if (output.failed)
        return -1;
    size = (uint32_t)(buffer_size(bytes) - start - sizeof size);
    memcpy(buffer_data(bytes) + start, &size, sizeof size);
    return 0;
}

void message_frame(json_t *message, struct buffer *bytes)
{
    if (message_try_frame(check_allocation(message), bytes) < 0)
        exit_out_of_memory();
    json_decref(message);
}

/*
 * msgpack-c reserves memory for as many items as a container declares, so first make sure that the
 * message holds them all. This walks the tags only, and leaves their meaning to the library.
 */
static bool holds_declared_items(const uint8_t *cursor, const uint8_t *end)
{
    /* For tags 0xc0 to 0xdf: the bytes of a length or count, and the bytes that always follow. */
    static const uint8_t count_size[32] = {[0x19] = 1, 2, 4, 2, 4, 2, 4};
    static const uint8_t fixed_size[32] = {[0x0a] = 4, 8, 1, 2, 4, 8, 1, 2, 4, 8};
    for (uint64_t pending_count = 1; pending_count > 0; pending_count--) {
        if (pending_count > (uint64_t)(end - cursor))
            return false;
        unsigned tag = *cursor++;
        uint64_t count = tag & (tag >= 0xa0 ? 31 : 15), skip = 0;
        if (tag >= 0xc0 && tag < 0xe0) {
            size_t bytes = count_size[tag & 31];
            skip = fixed_size[tag & 31];
            if (bytes > (size_t)(end - cursor) || (!bytes && !skip && tag > 0xc3))
                return false; /* truncated, or a binary or extension type, which no message uses */
            for (count = 0; bytes > 0; bytes--)
                count = count << 8 | *cursor++;
        }
        if ((tag & 0xf0) == 0x80 || tag == 0xde || tag == 0xdf)
            pending_count += 2 * count;
        else if ((tag & 0xf0) == 0x90 || tag == 0xdc || tag == 0xdd)
            pending_count += count;
        else if ((tag & 0xe0) == 0xa0 || (tag >= 0xd9 && tag <= 0xdb))
            skip = count;
        if (skip > (uint64_t)(end - cursor))
            return false;
        cursor += skip;
    }
    return cursor == end;
}

static json_t *convert_to_json(const msgpack_object *object)
{
    const msgpack_object_union *via = &object->via;
    json_auto_t *container = nullptr;
    switch (object->type) {
    case MSGPACK_OBJECT_NIL:
        return json_null();
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(via->boolean);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return json_integer(via->i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return json_real(via->f64);
    case MSGPACK_OBJECT_STR:
        return json_stringn_nocheck(via->str.size ? via->str.ptr : "", via->str.size);
    case MSGPACK_OBJECT_ARRAY:
        container = json_array();
        for (uint32_t i = 0; i < via->array.size; i++)
            if (json_array_append_new(container, convert_to_json(&via->array.ptr[i])) < 0)
                return nullptr;
        return json_incref(container);
    case MSGPACK_OBJECT_MAP:
        container = json_object();
        for (uint32_t i = 0; i < via->map.size; i++) {
            json_auto_t *key = convert_to_json(&via->map.ptr[i].key);
            json_t *value = convert_to_json(&via->map.ptr[i].val);
            if (json_object_set_new_nocheck(container, json_string_value(key), value) < 0)
                return nullptr;
        }
        return json_incref(container);
    default:
        return nullptr;
    }
}

json_t *message_decode(const char *data, size_t size)
{
    json_auto_t *message = nullptr;
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    bool is_complete = holds_declared_items((const uint8_t *)data, (const uint8_t *)data + size);
    errno = 0;
    if (is_complete &&
        msgpack_unpack_next(&unpacked, data, size, &(size_t){0}) == MSGPACK_UNPACK_SUCCESS)
        message = convert_to_json(&unpacked.data);
    bool lacks_memory = errno == ENOMEM;
    msgpack_unpacked_destroy(&unpacked);
    if (!json_is_object(message))
        return fail_null(lacks_memory ? "out of memory"
                                      : "message is not a well-formed msgpack map");
    return json_incref(message);
}

union descriptor_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

int message_send(int socket, json_t *message, int passed_fd)
{
    struct buffer body = {};
    message_frame(message, &body);
    struct iovec frame = {buffer_data(&body), buffer_size(&body)};
    struct msghdr packet = {.msg_iov = &frame, .msg_iovlen = 1};
    union descriptor_space control = {};
    if (passed_fd >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &passed_fd, sizeof(int));
        packet.msg_control = &control;
        packet.msg_controllen = sizeof control;
    }
    ssize_t sent = sendmsg(socket, &packet, MSG_NOSIGNAL);
    int result = sent == (ssize_t)frame.iov_len ? 0 : fail("cannot send a message: %m");
    buffer_clear(&body);
    return result;
}

static int receive_all(int socket, void *data, size_t size, int *passed_fd)
{
    for (struct iovec remaining = {data, size}; remaining.iov_len > 0;) {
        union descriptor_space control;
        struct msghdr packet = {.msg_iov = &remaining, .msg_iovlen = 1};
        if (passed_fd) {
            packet.msg_control = &control;
            packet.msg_controllen = sizeof control;
        }
        ssize_t bytes_read = recvmsg(socket, &packet, MSG_CMSG_CLOEXEC);
        if (bytes_read < 0 && errno == EINTR)
            continue;
        if (bytes_read <= 0)
            return bytes_read == 0 || errno == ECONNRESET
                       ? fail_with_code(ERROR_CONNECTION_CLOSED, "the connection was closed")
                   : errno == EAGAIN
                       ? fail_with_code(ERROR_TIMEOUT, "timeout while waiting for a message")
                       : fail("%m");
        if (passed_fd && CMSG_FIRSTHDR(&packet))
            memcpy(passed_fd, CMSG_DATA(&control.header), sizeof(int));
        remaining = (struct iovec){(char *)remaining.iov_base + bytes_read,
                                   remaining.iov_len - (size_t)bytes_read};
    }
    return 0;
}

json_t *message_receive(int socket, int *passed_fd)
{
    uint32_t size = 0;
    if (receive_all(socket, &size, sizeof size, passed_fd) < 0)
        return nullptr;
    if (size == 0 || size > MESSAGE_MAX)
        return fail_null("message size %u is outside 1 to %zu bytes", size, MESSAGE_MAX);
    AUTO_FREE char *body = check_allocation(malloc(size));
    return receive_all(socket, body, size, nullptr) < 0 ? nullptr : message_decode(body, size);
}
