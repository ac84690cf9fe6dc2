/* Recognises a few requests by their exact encoding, and leaves all others to the board. */
#include "board/host/local_reply.h"

#include "protocol/tvm/encode.h"
#include "protocol/tvm/version.h"
#include "runtime/legacy.h"
#include "session/worker/function_tables.h"

enum { NAME_SIZE_MAX = 256 };

/* Whether `body` is the encoding of `values`. */
static bool is_sequence(struct span body, enum dialect dialect, const struct value *values,
                        int count)
{
    AUTO_PACKET expected;
    packet_begin(&expected, CODE_RETURN);
    packet_add_sequence(&expected, dialect, values, count);
    size_t head_size = buffer_size(&expected.head) - sizeof(struct packet_header);
    return body.size == head_size + expected.tail.size &&
           memcmp(body.data, buffer_data(&expected.head) + sizeof(struct packet_header),
                  head_size) == 0;
}

#define VALUES(...) (struct value[]){__VA_ARGS__}, (int)COUNT(((struct value[]){__VA_ARGS__}))

/* Decodes a sequence of one string. An FFI client may send it as an object, with two tags. */
static bool read_name(struct span body, enum dialect dialect, char name[NAME_SIZE_MAX])
{
    int32_t head[2] = {};
    uint64_t size = 0;
    memcpy(head, body.data, MIN(body.size, sizeof head));
    bool is_object =
        dialect == DIALECT_FFI && (head[1] == TYPE_STRING || head[1] == TYPE_SMALL_STRING);
    size_t start = sizeof head + (is_object ? sizeof(int32_t) : 0) + sizeof size;
    if (body.size < start || body.size - start >= NAME_SIZE_MAX || head[0] != 1 ||
        !(is_object || head[1] == (dialect == DIALECT_FFI ? TYPE_TEXT : LEGACY_STRING)))
        return false;
    memcpy(&size, body.data + start - sizeof size, sizeof size);
    memcpy(name, body.data + start, body.size - start);
    name[body.size - start] = '\0';
    return size == body.size - start;
}

static uint64_t read_word_before(const char *end)
{
    uint64_t word;
    memcpy(&word, end - sizeof word, sizeof word);
    return word;
}

static struct live_handle *get_cache_entry(struct local_reply_state *state, uint64_t handle)
{
    return &state->live_handles[handle / 256 % COUNT(state->live_handles)];
}

static enum reply_mode append_reply(struct buffer *reply, enum dialect dialect,
                                    enum reply_mode mode, const struct value *values, int count)
{
    AUTO_PACKET packet;
    packet_begin(&packet, CODE_RETURN);
    packet_add_sequence(&packet, dialect, values, count);
    packet_seal(&packet);
    buffer_append(reply, buffer_data(&packet.head), buffer_size(&packet.head));
    return mode;
}

/* Old clients add the handle's type, which the session ignores. */
static enum reply_mode classify_free_request(struct local_reply_state *state, enum dialect dialect,
                                             int32_t code, struct span body)
{
    if (body.size < 2 * sizeof(uint64_t))
        return REPLY_FROM_BOARD;
    const char *end = body.data + body.size;
    uint64_t last = read_word_before(end), handle = last;
    bool is_known = false;
    if (code == CODE_FREE_DATA) {
        struct value device = {TYPE_DEVICE,
                               .integer = (int64_t)read_word_before(
                                   end - (dialect == DIALECT_FFI ? 12 : 8) * (body.size >= 20))};
        is_known = is_sequence(body, dialect, VALUES(device, HANDLE_VALUE(handle)));
    } else if (!(is_known = is_sequence(body, dialect, VALUES(HANDLE_VALUE(handle)))) &&
               dialect == DIALECT_LEGACY) {
        handle = read_word_before(end - sizeof last);
        is_known =
            is_sequence(body, dialect, VALUES(HANDLE_VALUE(handle), INT_VALUE((int64_t)last)));
    }
    if (is_known && code == CODE_FREE_HANDLE && is_session_function_handle(handle))
        return REPLY_LOCAL_ONLY;
    const struct live_handle *live = get_cache_entry(state, handle);
    return is_known && handle && live->handle == handle &&
                   (live->is_memory || code == CODE_FREE_HANDLE)
               ? REPLY_LOCAL_AND_FORWARD
               : REPLY_FROM_BOARD;
}

static bool is_session_file_removal(struct span body, enum dialect dialect)
{
    char name[NAME_SIZE_MAX];
    size_t handle_size = sizeof(uint64_t);
    return body.size > handle_size &&
           read_word_before(body.data + handle_size) ==
               get_session_function_handle("tvm.rpc.server.remove") &&
           read_name((struct span){body.data + handle_size, body.size - handle_size}, dialect,
                     name) &&
           !strchr(name, '/');
}

enum reply_mode local_reply_create(struct local_reply_state *state, enum dialect dialect,
                                   bool is_first, const char *packet, size_t size,
                                   struct buffer *reply)
{

    static const struct value none;
    struct packet_header header;
    memcpy(&header, packet, sizeof header);
    struct span body = {packet + sizeof header, size - sizeof header};
    size_t version_size;
    if (is_first && header.code == CODE_INIT_SERVER &&
        parse_protocol_version(body, &version_size) &&
        is_sequence((struct span){body.data + version_size, body.size - version_size}, DIALECT_FFI,
                    nullptr, 0)) {
        state->is_initialised = true;
        append_neutral_reply(header.code, reply);
        return REPLY_LOCAL_AND_FORWARD;
    }
    /* The request that reveals the dialect opens a runtime, which may fail. */
    if (!state->is_initialised || dialect == DIALECT_UNKNOWN)
        return REPLY_FROM_BOARD;
    char name[NAME_SIZE_MAX];
    enum reply_mode mode;
    switch (header.code) {
    case CODE_GET_GLOBAL:
        if (!read_name(body, dialect, name) || !get_session_function_handle(name))
            return REPLY_FROM_BOARD;
        return append_reply(reply, dialect, REPLY_LOCAL_ONLY,
                            VALUES(HANDLE_VALUE(get_session_function_handle(name))));
    case CODE_FREE_HANDLE:
    case CODE_FREE_DATA:
        mode = classify_free_request(state, dialect, header.code, body);
        return mode != REPLY_FROM_BOARD ? append_reply(reply, dialect, mode, &none, 1) : mode;
    case CODE_STREAM_SYNC:
        if (!is_sequence(body, dialect,
                         VALUES(DEVICE_VALUE(((DLDevice){kDLCPU, 0})), HANDLE_VALUE(0))))
            return REPLY_FROM_BOARD;
        return append_reply(reply, dialect, REPLY_LOCAL_ONLY, &none, 1);
    case CODE_CALL:
        if (!is_session_file_removal(body, dialect))
            return REPLY_FROM_BOARD;
        return append_reply(
            reply, dialect, REPLY_LOCAL_AND_FORWARD,
            VALUES(INT_VALUE(dialect == DIALECT_LEGACY ? LEGACY_NONE : TYPE_NONE), none));
    default:
        return REPLY_FROM_BOARD;
    }
}

/* Evicts every word of a free request, since the handle's offset depends on the dialect. */
void local_reply_record_request(struct local_reply_state *state, const char *start, size_t size)
{
    struct packet_header header;
    memcpy(&header, start, sizeof header);
    for (size_t end = sizeof header + sizeof(uint64_t);
         end <= size && (header.code == CODE_FREE_HANDLE || header.code == CODE_FREE_DATA);
         end += 4) {
        struct live_handle *live = get_cache_entry(state, read_word_before(start + end));
        if (live->handle == read_word_before(start + end))
            *live = (struct live_handle){};
    }
}

void local_reply_record_reply(struct local_reply_state *state, enum dialect dialect,
                              int32_t request, const char *packet, size_t size)
{
    static const int kinds[] = {TYPE_FUNCTION, TYPE_MODULE, TYPE_OBJECT};
    if (size < sizeof(struct packet_header) + sizeof(uint64_t))
        return;
    struct span body = {packet + sizeof(struct packet_header), size - sizeof(struct packet_header)};
    struct value handle = HANDLE_VALUE(read_word_before(packet + size));
    bool is_memory = request == CODE_ALLOCATE || request == CODE_ALLOCATE_WITH_SCOPE;
    bool is_live =
        (is_memory || request == CODE_GET_GLOBAL) && is_sequence(body, dialect, &handle, 1);
    for (size_t i = 0; i < COUNT(kinds) && request == CODE_CALL; i++)
        is_live |= is_sequence(
            body, dialect,
            VALUES(INT_VALUE(dialect == DIALECT_LEGACY ? get_legacy_tag(kinds[i]) : kinds[i]),
                   handle));
    if (is_live)
        *get_cache_entry(state, (uint64_t)handle.integer) =
            (struct live_handle){(uint64_t)handle.integer, is_memory};
}
