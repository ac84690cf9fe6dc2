/* Sends one request at a time, and waits for its reply. */
#include "client/session/blocking_calls.h"

#include "base/error.h"

#include <stdio.h>

static int wait_for_server(struct session_client *client)
{
    int status = transport_wait(&client->transport, client->timeout);
    if (status == 0)
        return fail_with_code(
            ERROR_TIMEOUT, "%s did not %s within %g s", client->transport.peer.text,
            client->phase == SESSION_HANDSHAKE ? "finish the handshake" : "answer",
            client->timeout);
    return status;
}

int session_client_connect(struct session_client *client, const struct endpoint *server,
                           const struct session_options *options)
{
    if (session_client_open(client, server, options) < 0)
        return -1;
    int status;
    while ((status = session_client_advance_opening(client)) == 0)
        if (wait_for_server(client) < 0)
            return -1;
    return status < 0 ? -1 : 0;
}

static int receive_reply(struct session_client *client, struct session_reply *reply)
{
    int status;
    while ((status = session_client_receive(client, reply)) == 0)
        if (wait_for_server(client) < 0)
            return -1;
    return status < 0 ? -1 : 0;
}

/* A late reply would be taken for that of the next request. */
static int close_after_error(struct session_client *client)
{
    client->reply_size = client->deferred_free_count = 0;
    transport_close(&client->transport);
    return -1;
}

/* A server may reply with an exception before it has read the request, whose data is borrowed. */
static int finish_sending(struct session_client *client)
{
    struct transport *transport = &client->transport;
    for (transport_flush(transport); transport->first_chunk && !transport->has_input_ended;)
        if (wait_for_server(client) < 0)
            return close_after_error(client);
    transport_drop_output(transport);
    for (; client->deferred_free_count > 0; client->deferred_free_count--)
        if (receive_reply(client, &(struct session_reply){}) < 0)
            return close_after_error(client);
    return 0;
}

int session_client_wait_for_reply(struct session_client *client, struct session_reply *reply)
{
    if (client->deferred_free_count == 0)
        transport_send_sole_request(&client->transport);
    if (finish_sending(client) < 0)
        return -1;
    if (receive_reply(client, reply) == 0)
        return 0;
    return get_error_code() == ERROR_REMOTE_EXCEPTION ? -1 : close_after_error(client);
}

int session_client_defer_free(struct session_client *client, enum packet_code code,
                              const struct value *arguments, int count)
{
    if (session_client_send(client, code, arguments, count) < 0)
        return -1;
    client->deferred_free_count++;
    return 0;
}

static int get_handle(const struct value *value, enum type type, uint64_t *handle)
{
    if (value->type != (int32_t)type && value->type != TYPE_NONE)
        return fail("the server returned a value of type %d in place of a handle", value->type);
    *handle = (uint64_t)value->integer;
    return 0;
}

static int request_handle(struct session_client *client, enum packet_code code,
                          const struct value *arguments, int count, uint64_t *handle)
{
    struct session_reply reply;
    if (session_client_send(client, code, arguments, count) < 0 ||
        session_client_wait_for_reply(client, &reply) < 0)
        return -1;
    return get_handle(&reply.value, TYPE_POINTER, handle);
}

int session_client_find_function(struct session_client *client, const char *name,
                                 uint64_t *function)
{
    return request_handle(client, CODE_GET_GLOBAL, &TEXT_VALUE(name), 1, function);
}

int session_client_call(struct session_client *client, uint64_t function,
                        const struct value *arguments, int count, struct value *result)
{
    struct session_reply reply;
    if (session_client_send_call(client, function, arguments, count) < 0 ||
        session_client_wait_for_reply(client, &reply) < 0)
        return -1;
    *result = reply.value;
    return 0;
}

/* The entry for `name`, or else an unused one, or else the last. */
static struct cached_function *get_cache_entry(struct session_client *client, const char *name)
{
    struct cached_function *entry = client->cached_functions;
    while (entry->handle && !string_equal(entry->name, name) &&
           entry < &client->cached_functions[COUNT(client->cached_functions) - 1])
        entry++;
    return entry;
}

int session_client_call_global(struct session_client *client, const char *name,
                               const struct value *arguments, int count, struct value *result)
{
    struct cached_function *entry = get_cache_entry(client, name);
    if (!string_equal(entry->name, name)) {
        if (session_client_find_function(client, name, &entry->handle) < 0)
            return -1;
        snprintf(entry->name, sizeof entry->name, "%s", name);
    }
    if (!entry->handle)
        return fail("the server has no function %s", name);
    return session_client_call(client, entry->handle, arguments, count, result);
}

int session_client_offer_mailboxes(struct session_client *client)
{
    union address address = get_local_address(client->transport.fd);
    uint64_t function = 0;
    if (address_is_loopback(&address) &&
        session_client_find_function(client, "rpcstack.attach_mailboxes", &function) < 0)
        return -1;
    char secret[MAILBOX_SECRET_SIZE];
    AUTO_CLOSE int file = -1;
    struct mailbox_pair *mailboxes = function ? mailbox_pair_create(secret, &file) : nullptr;
    if (!mailboxes)
        return 0;
    struct value arguments[] = {INT_VALUE(address_get_port(&address)), INT_VALUE(getpid()),
                                INT_VALUE(file), TEXT_VALUE(secret)};
    struct value is_attached = {};
    int status = session_client_call(client, function, arguments, COUNT(arguments), &is_attached);
    if (!is_attached.integer)
        mailbox_pair_unmap(&mailboxes);
    client->transport.mailboxes = mailboxes;
    return status;
}

int session_client_upload(struct session_client *client, const char *file_name,
                          struct span contents)
{
    struct value arguments[] = {TEXT_VALUE(file_name), {TYPE_SPAN, .span = &contents}};
    return session_client_call_global(client, "tvm.rpc.server.upload", arguments, COUNT(arguments),
                                      &(struct value){});
}

int session_client_load_module(struct session_client *client, const char *file_name,
                               struct span contents, uint64_t *module)
{
    struct value result;
    if (session_client_upload(client, file_name, contents) < 0 ||
        session_client_call_global(client, "tvm.rpc.server.load_module", &TEXT_VALUE(file_name), 1,
                                   &result) < 0)
        return -1;
    return get_handle(&result, TYPE_MODULE, module);
}

int session_client_find_module_function(struct session_client *client, uint64_t module,
                                        const char *name, uint64_t *function)
{
    struct value arguments[] = {
        {TYPE_MODULE, .integer = (int64_t)module}, TEXT_VALUE(name), INT_VALUE(1)};
    struct value result;
    if (session_client_call_global(client, "tvm.rpc.server.ModuleGetFunction", arguments,
                                   COUNT(arguments), &result) < 0)
        return -1;
    return get_handle(&result, TYPE_FUNCTION, function);
}

int session_client_allocate_tensor(struct session_client *client, struct remote_tensor *tensor)
{
    struct value arguments[] = {DESCRIPTOR_VALUE(tensor), {}};
    return request_handle(client, CODE_ALLOCATE_WITH_SCOPE, arguments, COUNT(arguments),
                          &tensor->handle);
}

static int send_copy_request(struct session_client *client, enum packet_code code,
                             const struct remote_tensor *tensor, struct span contents)
{
    AUTO_PACKET packet;
    packet_begin(&packet, code);
    packet_add_tensor(&packet, tensor);
    packet_add_bytes(&packet, &(uint64_t){contents.size}, sizeof(uint64_t));
    if (code == CODE_COPY_TO_REMOTE)
        packet.tail = contents;
    return session_client_send_packet(client, &packet);
}

int session_client_write_tensor(struct session_client *client, const struct remote_tensor *tensor,
                                struct span contents)
{
    return send_copy_request(client, CODE_COPY_TO_REMOTE, tensor, contents) < 0
               ? -1
               : session_client_wait_for_reply(client, &(struct session_reply){});
}

int session_client_read_tensor(struct session_client *client, const struct remote_tensor *tensor,
                               void *data, size_t size)
{
    struct transport *transport = &client->transport;
    struct packet_header expected = {sizeof expected.code + size, CODE_COPY_ACK};
    if (send_copy_request(client, CODE_COPY_FROM_REMOTE, tensor, (struct span){.size = size}) < 0 ||
        finish_sending(client) < 0)
        return -1;
    session_client_drop_reply(client);
    while (buffer_size(&transport->input) < sizeof expected && !transport->has_input_ended)
        if (wait_for_server(client) < 0)
            return close_after_error(client);
    if (buffer_size(&transport->input) < sizeof expected ||
        memcmp(buffer_data(&transport->input), &expected, sizeof expected) != 0)
        return session_client_wait_for_reply(client, &(struct session_reply){}) < 0
                   ? -1
                   : fail("the server's reply lacks the tensor's %zu bytes", size);

    buffer_consume(&transport->input, sizeof expected);
    transport_receive_into(transport, data, size);
    while (transport->destination.iov_len > 0) {
        int status = transport->has_input_ended
                         ? fail_with_code(ERROR_CONNECTION_CLOSED,
                                          "the server closed the connection within a tensor")
                         : wait_for_server(client);
        if (status < 0)
            return close_after_error(client);
    }
    return 0;
}
