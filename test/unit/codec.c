/* The session protocol's codec, without a session or a socket. */
#include "unit.h"

#include "protocol/tvm/decode.h"
#include "protocol/tvm/encode.h"
#include "session/hash.h"

enum { VALUE_COUNT_MAX = 8, SEED_COUNT = 300 };

/* The storage behind a random sequence. */
struct sample {
    struct value values[VALUE_COUNT_MAX];
    struct span spans[VALUE_COUNT_MAX];
    struct remote_tensor tensors[VALUE_COUNT_MAX];
    int count;
};

static void make_sample(uint32_t seed, struct sample *sample)
{
    static const int types[] = {TYPE_NONE,    TYPE_INT,      TYPE_BOOL,       TYPE_FLOAT,
                                TYPE_POINTER, TYPE_DEVICE,   TYPE_DESCRIPTOR, TYPE_TEXT,
                                TYPE_SPAN,    TYPE_FUNCTION, TYPE_MODULE};
    static const char text[] = "text\0with a NUL";
    static int64_t shape[] = {3, 0, INT64_MAX};
    sample->count = (int)(hash_u32(seed) % (VALUE_COUNT_MAX + 1));
    for (int i = 0; i < sample->count; i++) {
        uint32_t random = hash_u32(seed * 64 + (uint32_t)i + 1);
        uint64_t word = (uint64_t)random << 32 | hash_u32(random);
        struct value *value = &sample->values[i];
        *value = (struct value){types[random % COUNT(types)], .integer = (int64_t)word};
        sample->spans[i] = (struct span){text, word % sizeof text};
        sample->tensors[i] = (struct remote_tensor){
            {nullptr, {kDLCUDA, i}, (int)(word % 4), {kDLFloat, 16, 4}, shape, nullptr, random},
            word};
        if (value->type == TYPE_TEXT)
            *value = TEXT_VALUE(text + word % 5);
        else if (value->type == TYPE_SPAN)
            value->span = &sample->spans[i];
        else if (value->type == TYPE_DESCRIPTOR)
            value->remote_tensor = &sample->tensors[i];
    }
}

static struct buffer encode_body(enum dialect dialect, const struct value *values, int count)
{
    struct packet packet;
    struct packet_header header;
    packet_begin(&packet, CODE_RETURN);
    assert_int_equal(packet_add_sequence(&packet, dialect, values, count), 0);
    assert_int_equal(packet_seal(&packet), 0);
    buffer_append(&packet.head, packet.tail.data, packet.tail.size);
    memcpy(&header, buffer_data(&packet.head), sizeof header);
    buffer_consume(&packet.head, sizeof header);
    assert_int_equal(header.length, sizeof header.code + buffer_size(&packet.head));
    return packet.head;
}

static void assert_values_equal(const struct value *actual, const struct value *expected)
{
    assert_int_equal(actual->type, expected->type);
    if (expected->type == TYPE_TEXT) {
        assert_string_equal(actual->text, expected->text);
    } else if (expected->type == TYPE_SPAN) {
        assert_int_equal(actual->span->size, expected->span->size);
        assert_memory_equal(actual->span->data, expected->span->data, expected->span->size);
    } else if (expected->type == TYPE_DESCRIPTOR) {
        const DLTensor *a = actual->descriptor, *b = expected->descriptor;
        assert_true(actual->remote_tensor->handle == expected->remote_tensor->handle);
        assert_true(a->ndim == b->ndim && a->byte_offset == b->byte_offset);
        assert_memory_equal(&a->device, &b->device, sizeof b->device);
        assert_memory_equal(&a->dtype, &b->dtype, sizeof b->dtype);
        assert_memory_equal(a->shape, b->shape, (size_t)b->ndim * sizeof *b->shape);
    } else if (expected->type != TYPE_NONE) {
        assert_true(actual->integer == expected->integer);
    }
}

static void test_random_sequence_in_either_dialect_round_trips(void **)
{
    for (uint32_t seed = 0; seed < 2 * SEED_COUNT; seed++) {
        enum dialect dialect = seed % 2 ? DIALECT_LEGACY : DIALECT_FFI;
        struct sample sample;
        struct sequence decoded;
        make_sample(seed / 2, &sample);
        struct buffer body = encode_body(dialect, sample.values, sample.count);
        AUTO_PACKET_READER reader =
            packet_reader_from_memory(buffer_data(&body), buffer_size(&body));
        assert_int_equal(decode_sequence(&reader, dialect, false, &decoded), 0);
        assert_int_equal(decoded.count, sample.count);
        for (int i = 0; i < sample.count; i++)
            assert_values_equal(&decoded.values[i], &sample.values[i]);
        buffer_clear(&body);
    }
}

static void test_body_of_wrong_length_is_rejected(void **)
{
    for (uint32_t seed = 0; seed < 2 * SEED_COUNT; seed++) {
        enum dialect dialect = seed % 2 ? DIALECT_LEGACY : DIALECT_FFI;
        struct sample sample;
        make_sample(seed / 2, &sample);
        struct buffer body = encode_body(dialect, sample.values, sample.count);
        size_t valid_size = buffer_size(&body);
        buffer_append(&body, "", 1);
        for (size_t size = 0; size <= valid_size + 1; size++) {
            AUTO_PACKET_READER reader = packet_reader_from_memory(buffer_data(&body), size);
            assert_int_equal(decode_sequence(&reader, dialect, false, &(struct sequence){}),
                             size == valid_size ? 0 : -1);
        }
        buffer_clear(&body);
    }
}

static void test_streamed_bytes_stay_in_reader(void **)
{
    struct value bytes = {TYPE_SPAN, .span = &(struct span){"contents", 8}};
    struct buffer body = encode_body(DIALECT_FFI, VALUE_LIST(TEXT_VALUE("name"), bytes));
    AUTO_PACKET_READER reader = packet_reader_from_memory(buffer_data(&body), buffer_size(&body));
    struct sequence decoded;
    char contents[8];
    assert_int_equal(decode_sequence(&reader, DIALECT_FFI, true, &decoded), 0);
    assert_true(!decoded.values[1].span->data && decoded.values[1].span->size == 8);
    assert_int_equal(packet_read(&reader, contents, sizeof contents), 0);
    assert_memory_equal(contents, "contents", sizeof contents);
    assert_fails_with(packet_read(&reader, contents, 1) < 0, "shorter than its contents");
    buffer_clear(&body);
}

RUN_TESTS(TEST(test_random_sequence_in_either_dialect_round_trips),
          TEST(test_body_of_wrong_length_is_rejected), TEST(test_streamed_bytes_stay_in_reader))
