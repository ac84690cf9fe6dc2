/* Detects a client's dialect, and encodes the replies that a server sends without a session. */
#include "protocol/tvm/dialect.h"

#include "protocol/tvm/version.h"

static enum dialect select_dialect(bool is_legacy)
{
    return is_legacy ? DIALECT_LEGACY : DIALECT_FFI;
}

/* The legacy dialect puts all tags first, and the FFI one puts each before its value. */
enum dialect dialect_detect(int32_t code, const char *body, size_t size)
{
    size_t start = 0;
    if (code == CODE_INIT_SERVER && !parse_protocol_version((struct span){body, size}, &start))
        return select_dialect(size >= 13 && memcmp(body + 8, "0.7.0", 5) == 0);

    struct {
        int32_t count, words[4];
    } sequence = {};
    memcpy(&sequence, body + start, MIN(size - start, sizeof sequence));
    const int32_t *words = sequence.words;
    switch (code) {
    case CODE_INIT_SERVER:
        if (sequence.count == 0)
            return DIALECT_UNKNOWN;
        return select_dialect(words[0] == LEGACY_STRING && words[1] != TYPE_STRING);
    case CODE_GET_GLOBAL:
        return select_dialect(words[0] == LEGACY_STRING && words[1] != TYPE_STRING);
    case CODE_ALLOCATE_WITH_SCOPE:
        return select_dialect(words[1] == LEGACY_NONE || words[1] == LEGACY_STRING);
    case CODE_GET_ATTRIBUTE:
    case CODE_ALLOCATE:
        return select_dialect(words[1] == get_legacy_tag(TYPE_INT));
    case CODE_STREAM_SYNC:
    case CODE_FREE_STREAM:
    case CODE_SET_STREAM:
        if (words[1] == get_legacy_tag(TYPE_POINTER) && words[3] == TYPE_POINTER)
            return DIALECT_UNKNOWN;
        return select_dialect(words[1] == get_legacy_tag(TYPE_POINTER));
    case CODE_SET_DEVICE:
    case CODE_CREATE_STREAM:
    case CODE_CURRENT_STREAM:
        return DIALECT_UNKNOWN;
    default:
        return DIALECT_FFI;
    }
}

static void append_header(struct buffer *packet, enum packet_code code, size_t body_size)
{
    struct packet_header header = {sizeof header.code + body_size, (int32_t)code};
    buffer_append(packet, &header, sizeof header);
}

void append_neutral_reply(int32_t code, struct buffer *packet)
{
    /* No values, or one that decodes as a null pointer in one dialect and as 0.0 in the other. */
    int32_t sequence[] = {code != CODE_INIT_SERVER, TYPE_FLOAT, 0, 0};
    size_t size = sequence[0] ? sizeof sequence : sizeof sequence[0];
    append_header(packet, CODE_RETURN, size);
    buffer_append(packet, sequence, size);
}

void append_exception_reply(enum dialect dialect, const char *text, const char *session_id,
                            struct buffer *packet)
{
    AUTO_FREE char *message = format_string("%s\n(rpcstack session %s)", text, session_id);
    struct {
        int32_t count, tag;
        uint64_t size;
    } sequence = {1, dialect == DIALECT_LEGACY ? LEGACY_STRING : TYPE_TEXT, strlen(message)};
    append_header(packet, CODE_EXCEPTION, sizeof sequence + strlen(message));
    buffer_append(packet, &sequence, sizeof sequence);
    buffer_append(packet, message, strlen(message));
}
