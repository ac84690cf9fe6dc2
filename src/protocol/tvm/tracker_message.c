/* Validates and converts the tracker protocol's messages. */
#include "protocol/tvm/tracker_message.h"

#include "base/error.h"
#include "base/text.h"
#include "net/frame.h"

enum { STRING_LENGTH_MAX = 1024 };

static bool is_short_string(const json_t *value)
{
    return json_is_string(value) && json_string_length(value) <= STRING_LENGTH_MAX;
}

static const char *get_nonempty_string(const json_t *value)
{
    return json_string_length(value) ? json_string_value(value) : nullptr;
}

/* The C++, Android and iOS servers send a string. Returns 0 for an invalid port. */
static int decode_port(const json_t *value)
{
    long long port = json_integer_value(value);
    if (json_is_string(value))
        parse_integer(json_string_value(value), 1, UINT16_MAX, &port);
    return port >= 1 && port <= UINT16_MAX ? (int)port : 0;
}

json_t *watch_request_encode(const struct watch_request *request)
{
    return json_pack("[i {s {sO si sb sb sb sf}}]", TRACKER_PING, QUERY_WATCH, "record",
                     request->record, "supervisor", request->supervisor_pid, "withhold",
                     request->withhold, "leaving", request->is_leaving, "kick", request->kick,
                     "limit", request->max_session_seconds);
}

static int decode_watch_request(json_t *members, struct watch_request *request)
{
    *request = (struct watch_request){};
    int withhold = false, is_leaving = false, kick = false;
    json_error_t error;
    if (json_unpack_ex(members, &error, 0, "{so s?i s?b s?b s?b s?F}", "record", &request->record,
                       "supervisor", &request->supervisor_pid, "withhold", &withhold, "leaving",
                       &is_leaving, "kick", &kick, "limit", &request->max_session_seconds) < 0)
        return fail("invalid " QUERY_WATCH " query: %s", error.text);
    request->withhold = withhold;
    request->is_leaving = is_leaving;
    request->kick = kick;
    return 0;
}

json_t *watch_reply_encode(const struct watch_reply *reply)
{
    if (reply->is_refused)
        return json_integer(TRACKER_FAILURE);
    return json_pack("{so* so* sb}", "number",
                     reply->device_number ? json_integer(reply->device_number) : nullptr,
                     "held_seconds",
                     reply->is_held ? json_from_seconds(reply->held_seconds) : nullptr, "cut",
                     reply->must_end_session);
}

struct watch_reply watch_reply_decode(json_t *value)
{
    struct watch_reply reply = {.held_seconds = -1};
    int must_end_session = false;
    if (json_unpack(value, "{s?I s?F s?b}", "number", &reply.device_number, "held_seconds",
                    &reply.held_seconds, "cut", &must_end_session) < 0)
        return (struct watch_reply){.is_refused = true};
    reply.is_held = reply.held_seconds >= 0;
    reply.held_seconds = MAX(reply.held_seconds, 0);
    reply.must_end_session = must_end_session;
    return reply;
}

/* An unknown query is a plain PING, as it is to an upstream tracker. */
static int decode_query(json_t *members, struct tracker_query *query)
{
    json_t *watch = json_object_get(members, QUERY_WATCH);
    *query = (struct tracker_query){PING_PLAIN};
    if (watch)
        query->kind = PING_WATCH;
    else if (json_object_get(members, QUERY_DEVICES))
        query->kind = PING_DEVICES;
    else if (json_unpack(members, "{ss}", QUERY_KEY_STATUS, &query->key) == 0)
        query->kind = PING_KEY_STATUS;
    else if (json_unpack(members, "{sI}", QUERY_LEASE_DEVICE, &query->device_number) == 0)
        query->kind = PING_LEASE_DEVICE;
    return watch ? decode_watch_request(watch, &query->watch) : 0;
}

static int decode_put(const json_t *value, struct put_message *put)
{
    const json_t *key = json_array_get(value, 1), *resource = json_array_get(value, 2);
    const json_t *match_key = json_array_get(resource, 1), *host = json_array_get(value, 3);
    int port = decode_port(json_array_get(resource, 0));
    if (!is_short_string(key) || !is_short_string(match_key) || !port ||
        (host && !json_is_null(host) && !is_short_string(host)))
        return fail("PUT takes a key, [port, match key] and a host, each of at most %d bytes",
                    STRING_LENGTH_MAX);
    *put = (struct put_message){json_string_value(key), json_string_value(match_key),
                                get_nonempty_string(host), port};
    return 0;
}

static int decode_request(const json_t *value, struct request_message *request)
{
    const json_t *key = json_array_get(value, 1), *priority = json_array_get(value, 3);
    if (!is_short_string(key) || !json_is_number(priority))
        return fail("REQUEST takes a key of at most %d bytes, a user and a priority",
                    STRING_LENGTH_MAX);
    *request = (struct request_message){json_string_value(key),
                                        get_nonempty_string(json_array_get(value, 2)),
                                        json_number_value(priority)};
    return 0;
}

static int decode_update(json_t *members, struct update_message *update)
{
    const json_t *key = json_object_get(members, "key");
    const json_t *address = json_object_get(members, "addr");
    if (!json_is_object(members) || (key && !json_is_string(key)) ||
        (address && json_array_size(address) != 2))
        return fail("UPDATE_INFO takes an object, with a string in key and [host, port] in addr");
    json_t *report = json_object_get(members, DEVICE_REPORT);
    *update = (struct update_message){members, report};
    return report ? server_report_decode(report, &update->report) : 0;
}

int tracker_message_decode(const json_t *value, struct tracker_message *message)
{
    json_int_t code = json_integer_value(json_array_get(value, 0));
    if (code < TRACKER_PING || code > TRACKER_PENDING_KEYS)
        return fail("the message does not begin with a code from %d to %d", TRACKER_PING,
                    TRACKER_PENDING_KEYS);
    message->code = (enum tracker_code)code;
    switch (message->code) {
    case TRACKER_PING:
        return decode_query(json_array_get(value, 1), &message->query);
    case TRACKER_PUT:
        return decode_put(value, &message->put);
    case TRACKER_REQUEST:
        return decode_request(value, &message->request);
    case TRACKER_UPDATE_INFO:
        return decode_update(json_array_get(value, 1), &message->update);
    default:
        return 0;
    }
}

struct server_record server_record_decode(const json_t *members)
{
    const json_t *address = json_object_get(members, "addr"), *port = json_array_get(address, 1);
    return (struct server_record){json_string_value(json_object_get(members, "key")),
                                  json_string_value(json_array_get(address, 0)), decode_port(port),
                                  json_is_string(port)};
}

int key_summary_decode(json_t *reply, const char *key, struct key_summary *summary)
{
    json_t *records, *record;
    json_int_t free_count = 0;
    if (json_unpack(reply, "[i {s{s?{sI}} so}]", &(int){0}, "queue_info", key, "free", &free_count,
                    "server_info", &records) < 0)
        return fail("the tracker's reply is not a summary");
    *summary = (struct key_summary){json_array(), free_count};
    AUTO_FREE char *expected_key = format_string("server:%s", key);
    size_t index;
    json_array_foreach (records, index, record) {
        const char *record_key = server_record_decode(record).key;
        if (record_key && string_equal(record_key, expected_key))
            json_array_append(summary->records, record);
    }
    return 0;
}

ssize_t tracker_parse_magic(const char *data, size_t size)
{
    int32_t magic = TRACKER_MAGIC;
    if (memcmp(data, &magic, MIN(size, sizeof magic)) != 0)
        return fail("the peer does not use the tracker protocol");
    return size < sizeof magic ? 0 : sizeof magic;
}

ssize_t tracker_parse_message(const char *data, size_t size, size_t size_max, json_t **message)
{
    ssize_t frame_size = get_frame_size(data, size, size_max);
    if (frame_size <= 0)
        return frame_size;
    json_error_t error;
    *message = json_loadb(data + FRAME_HEADER_SIZE, (size_t)frame_size - FRAME_HEADER_SIZE,
                          JSON_DECODE_ANY, &error);
    /* Jansson's own text would quote the message, and with it perhaps a match key. */
    return *message ? frame_size : fail("a message is not valid JSON, at byte %d", error.position);
}
