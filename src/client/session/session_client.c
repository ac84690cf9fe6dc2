/* Exchanges the session handshake, queues requests, and decodes replies. */
#include "client/session/session_client.h"

#include "base/error.h"
#include "protocol/tvm/handshake.h"
#include "protocol/tvm/version.h"

#include <math.h>
#include <stdio.h>

constexpr uint64_t REPLY_SIZE_MAX = INT32_MAX;
constexpr size_t COPIED_TAIL_SIZE_MAX = KIB(4);
constexpr double CONNECT_TIMEOUT_MAX = 30;
constexpr int EXCEPTION_PART_SIZE = 2000; /* two parts fit in an error message */

/* TVM's C++ server accepts only whole seconds. */
static void append_option(char *key, size_t capacity, const char *name, double seconds)
{
    size_t length = strlen(key);
    if (seconds > 0)
        snprintf(key + length, capacity - length, " -%s=%.0f", name, ceil(seconds));
}

int session_client_open(struct session_client *client, const struct endpoint *server,
                        const struct session_options *options)
{
    *client = (struct session_client){.transport.fd = -1,
                                      .timeout = options->timeout,
                                      .skips_initialization = options->skips_initialization};
    char key[HANDSHAKE_KEY_MAX + 2];
    snprintf(key, sizeof key, "client:%s", options->key);
    append_option(key, sizeof key, "timeout", options->session_timeout);
    append_option(key, sizeof key, "idle-timeout", options->idle_timeout);
    int32_t header[] = {HANDSHAKE_MAGIC, (int32_t)strlen(key)};
    if (header[1] > HANDSHAKE_KEY_MAX)
        return fail("the session key is over the limit of %d bytes", HANDSHAKE_KEY_MAX);
    if (transport_open(&client->transport, server, MIN(options->timeout, CONNECT_TIMEOUT_MAX)) <
            0 ||
        transport_queue_copy(&client->transport, header, sizeof header) < 0)
        return -1;
    client->transport.interrupt_check = options->interrupt_check;
    return transport_queue_copy(&client->transport, key, strlen(key));
}

void session_client_close(struct session_client *client)
{
    struct packet_header request = {sizeof request.code, CODE_SHUTDOWN};
    if (client->deferred_free_count > 0)
        transport_drop_output(&client->transport);
    if (client->transport.fd >= 0 && client->phase != SESSION_HANDSHAKE &&
        !client->transport.first_chunk &&
        transport_queue_copy(&client->transport, &request, sizeof request) == 0)
        transport_flush(&client->transport);
    transport_close(&client->transport);
    packet_reader_clear(&client->reader);
}

int session_client_send_packet(struct session_client *client, struct packet *packet)
{
    struct transport *transport = &client->transport;
    if (transport->fd < 0)
        return fail_with_code(ERROR_CONNECTION_CLOSED, "an earlier error has ended the session");
    if (packet_seal(packet) < 0 ||
        transport_queue_copy(transport, buffer_data(&packet->head), buffer_size(&packet->head)) < 0)
        return -1;
    int status = packet->tail.size <= COPIED_TAIL_SIZE_MAX
                     ? transport_queue_copy(transport, packet->tail.data, packet->tail.size)
                     : transport_queue_borrowed(transport, packet->tail.data, packet->tail.size);
    if (status < 0)
        transport_close(transport); /* the head must not be sent without its tail */
    return status;
}

static int send_with_arguments(struct session_client *client, struct packet *packet,
                               const struct value *arguments, int count)
{
    if (packet_add_sequence(packet, client->dialect, arguments, count) < 0)
        return -1;
    return session_client_send_packet(client, packet);
}

int session_client_send(struct session_client *client, enum packet_code code,
                        const struct value *arguments, int count)
{
    AUTO_PACKET packet;
    packet_begin(&packet, code);
    if (code == CODE_INIT_SERVER)
        packet_add_string(&packet, get_protocol_version(client->version_index)->name);
    return send_with_arguments(client, &packet, arguments, count);
}

int session_client_send_call(struct session_client *client, uint64_t function,
                             const struct value *arguments, int count)
{
    AUTO_PACKET packet;
    packet_begin(&packet, CODE_CALL);
    packet_add_bytes(&packet, &function, sizeof function);
    return send_with_arguments(client, &packet, arguments, count);
}

void session_client_drop_reply(struct session_client *client)
{
    packet_reader_clear(&client->reader);
    if (client->reply_size > 0)
        buffer_consume(&client->transport.input, client->reply_size);
    client->reply_size = 0;
}

/* Returns 1 and sets the code and the body, or 0 if the packet is incomplete, or -1. */
static int receive_packet(struct session_client *client, int32_t *code, struct span *body)
{
    struct buffer *input = &client->transport.input;
    session_client_drop_reply(client);
    struct packet_header header;
    if (buffer_size(input) >= sizeof header) {
        memcpy(&header, buffer_data(input), sizeof header);
        if (header.length < sizeof header.code || header.length > REPLY_SIZE_MAX)
            return fail("the server's reply is not a packet: its length is %ju bytes",
                        (uintmax_t)header.length);
        *code = header.code;
        *body = (struct span){buffer_data(input) + sizeof header,
                              (size_t)header.length - sizeof header.code};
        if (buffer_size(input) - sizeof header >= body->size) {
            client->reply_size = sizeof header + body->size;
            return 1;
        }
        if (buffer_try_reserve(input, sizeof header + body->size - buffer_size(input)) < 0)
            return fail_out_of_memory();
    }
    if (client->transport.has_input_ended)
        return fail_with_code(ERROR_CONNECTION_CLOSED,
                              "the server closed the connection; see its log");
    return 0;
}

/* The reply to InitServer is None or a string, whose tags differ between the dialects. */
static enum dialect detect_dialect(struct span body)
{
    int32_t words[2] = {};
    memcpy(words, body.data, MIN(body.size, sizeof words));
    return words[1] == LEGACY_NONE || words[1] == LEGACY_STRING ? DIALECT_LEGACY : DIALECT_FFI;
}

/* A call's result follows its type code, which alone tells a handle from a pointer. */
static struct session_reply decode_result(enum dialect dialect, struct sequence sequence)
{
    if (sequence.count < 2)
        return (struct session_reply){sequence.count ? sequence.values[0] : (struct value){}};
    struct session_reply reply = {sequence.values[1]};
    int type = (int)sequence.values[0].integer;
    if (dialect == DIALECT_LEGACY)
        type = get_type_from_legacy_tag(type);
    if (reply.value.type == TYPE_POINTER && type >= TYPE_OBJECT)
        reply.value.type = type == TYPE_FUNCTION || type == TYPE_MODULE ? type : TYPE_OBJECT;
    if (sequence.count > 2)
        reply.owner_handle = (uint64_t)sequence.values[2].integer;
    return reply;
}

/* The cause may precede or follow a long backtrace, so keep both ends. */
static int fail_with_exception(const char *text)
{
    size_t length = strlen(text), part_size = EXCEPTION_PART_SIZE;
    if (length <= 2 * part_size)
        return fail_with_code(ERROR_REMOTE_EXCEPTION, "the server reports: %s", text);
    return fail_with_code(ERROR_REMOTE_EXCEPTION, "the server reports: %.*s\n[...]\n%s",
                          EXCEPTION_PART_SIZE, text, text + length - part_size);
}

int session_client_receive(struct session_client *client, struct session_reply *reply)
{
    int32_t code;
    struct span body;
    int status = receive_packet(client, &code, &body);
    if (status <= 0)
        return status;
    if (code != CODE_RETURN && code != CODE_EXCEPTION)
        return fail("the server's reply has the unexpected code %d", code);
    if (client->dialect == DIALECT_UNKNOWN)
        client->dialect = detect_dialect(body);
    struct sequence sequence;
    client->reader = packet_reader_from_memory(body.data, body.size);
    if (decode_sequence(&client->reader, client->dialect, false, &sequence) < 0)
        return wrap_error("the server's reply is invalid: %s", get_error_message());
    *reply = decode_result(client->dialect, sequence);
    if (code == CODE_EXCEPTION)
        return fail_with_exception(reply->value.type == TYPE_TEXT ? reply->value.text : "no text");
    return 1;
}

static int receive_handshake(struct transport *transport)
{
    int32_t header[2] = {HANDSHAKE_MAGIC, 0};
    size_t size = buffer_size(&transport->input);
    if (size >= sizeof header[0])
        memcpy(header, buffer_data(&transport->input),
               size < sizeof header ? sizeof header[0] : sizeof header);
    if (header[0] == HANDSHAKE_MISMATCH)
        return fail("the server has no match for the key");
    if (header[0] == HANDSHAKE_DUPLICATE)
        return fail("the proxy already has a client with that key");
    if (header[0] != HANDSHAKE_MAGIC || header[1] < 0 || header[1] > HANDSHAKE_KEY_MAX)
        return fail("the peer does not use TVM's session protocol");
    if (size >= sizeof header + (size_t)header[1]) {
        buffer_consume(&transport->input, sizeof header + (size_t)header[1]);
        return 1;
    }
    if (transport->has_input_ended)
        return fail_with_code(ERROR_CONNECTION_CLOSED,
                              "the peer closed the connection during the handshake");
    return 0;
}

/* TVM's server accepts only its own protocol version, but lets a client offer another. */
static int receive_initialization(struct session_client *client)
{
    int status;
    while ((status = session_client_receive(client, &(struct session_reply){})) < 0 &&
           get_error_code() == ERROR_REMOTE_EXCEPTION &&
           get_protocol_version(client->version_index + 1)) {
        client->version_index++;
        if (session_client_send(client, CODE_INIT_SERVER, nullptr, 0) < 0)
            return -1;
    }
    return status;
}

int session_client_advance_opening(struct session_client *client)
{
    if (client->phase == SESSION_HANDSHAKE) {
        int status = receive_handshake(&client->transport);
        if (status < 0)
            return wrap_error("%s did not accept the session: %s", client->transport.peer.text,
                              get_error_message());
        if (status == 0)
            return 0;
        client->phase = client->skips_initialization ? SESSION_READY : SESSION_INITIALIZING;
        if (!client->skips_initialization &&
            session_client_send(client, CODE_INIT_SERVER, nullptr, 0) < 0)
            return -1;
    }
    if (client->phase == SESSION_INITIALIZING) {
        int status = receive_initialization(client);
        if (status <= 0)
            return status;
        client->phase = SESSION_READY;
    }
    return 1;
}
