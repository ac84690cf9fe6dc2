/* Addresses, text and messages. */
#include "unit.h"

#include "base/text.h"
#include "net/address.h"
#include "protocol/control/control.h"
#include "protocol/message.h"

static void test_endpoint_parse_accepts_only_valid_text(void **)
{
    static const struct {
        const char *text, *host;
        int port;
    } cases[] = {{"a.local", "a.local", 0},
                 {"10.0.0.1:9190", "10.0.0.1", 9190},
                 {"[::1]:65535", "::1", 65535},
                 {"[::1]", "::1", 0},
                 {"fe80::1%eth0", "fe80::1%eth0", 0}};
    struct endpoint endpoint;
    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_int_equal(endpoint_parse(cases[i].text, &endpoint), 0);
        assert_string_equal(endpoint.host, cases[i].host);
        assert_int_equal(endpoint.port, cases[i].port);
    }
    static const char *const invalid[] = {"",        ":1",   "a:",     "a:0",
                                          "a:65536", "[::1", "[::1]1", "a b:1"};
    for (size_t i = 0; i < COUNT(invalid); i++)
        assert_int_equal(endpoint_parse(invalid[i], &endpoint), -1);
}

static void test_parse_seconds_rejects_negative_and_infinite(void **)
{
    double seconds;
    assert_int_equal(parse_seconds("1e-3", &seconds), 0);
    assert_true(seconds == 0.001);
    static const char *const invalid[] = {"", "-1", "nan", "inf", "1s", "0,5"};
    for (size_t i = 0; i < COUNT(invalid); i++)
        assert_fails_with(parse_seconds(invalid[i], &seconds) < 0, "not a number of seconds");
}

static void test_escape_text_escapes_control_and_invalid_bytes(void **)
{
    AUTO_FREE char *text = escape_text("é✓\n\033[1m\xc2\x9b\xff\xed\xa0\x80%s\xc3");
    assert_string_equal(text, "é✓\\x0a\\x1b[1m\\xc2\\x9b\\xff\\xed\\xa0\\x80%s\\xc3");
}

static void test_message_round_trips_and_prefixes_fail(void **)
{
    AUTO_FREE char *long_text = format_string("%70000s", "");
    json_auto_t *message = json_pack("{s[iiiII] sf s[bbn] s{} ss so}", "integers", 0, -33, 300,
                                     INT64_MIN, INT64_MAX, "real", 0.1, "atoms", 1, 0, "empty",
                                     "long", long_text, "raw", json_from_string("\xff"));
    struct buffer bytes = {};
    message_frame(json_incref(message), &bytes);
    buffer_consume(&bytes, sizeof(uint32_t));
    json_auto_t *decoded = message_decode(buffer_data(&bytes), buffer_size(&bytes));
    assert_true(json_equal(message, decoded));
    for (size_t size = 0; size < buffer_size(&bytes); size++)
        assert_null(message_decode(buffer_data(&bytes), size));
    buffer_clear(&bytes);
}

static void test_message_decode_rejects_false_counts(void **)
{
    assert_fails_with(!message_decode("\x81\xa1x\xdd\x7f\xff\xff\xff", 8), "msgpack");
    assert_fails_with(!message_decode("\x81\x01\x01", 3), "msgpack");
}

static void test_control_message_round_trips(void **)
{
    AUTO_CONTROL decoded = {};
    struct control sent = {CONTROL_ADDRESS, .address = {"::1", 9190}};
    assert_int_equal(control_decode(control_encode(&sent), &decoded), 0);
    assert_int_equal(decoded.kind, CONTROL_ADDRESS);
    assert_string_equal(decoded.address.host, "::1");
    assert_int_equal(decoded.address.port, 9190);
}

static void test_control_decode_rejects_missing_member_and_unknown_kind(void **)
{
    AUTO_CONTROL incomplete = {}, unknown = {};
    json_t *value = json_pack("{ss ss}", "kind", "address", "text", "::1");
    assert_fails_with(control_decode(value, &incomplete) < 0, "'address' lacks");
    assert_fails_with(control_decode(json_pack("{ss}", "kind", "new"), &unknown) < 0, "'new'");
}

RUN_TESTS(TEST(test_control_message_round_trips),
          TEST(test_control_decode_rejects_missing_member_and_unknown_kind),
          TEST(test_endpoint_parse_accepts_only_valid_text),
          TEST(test_parse_seconds_rejects_negative_and_infinite),
          TEST(test_escape_text_escapes_control_and_invalid_bytes),
          TEST(test_message_round_trips_and_prefixes_fail),
          TEST(test_message_decode_rejects_false_counts))
