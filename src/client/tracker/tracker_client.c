/* Exchanges the tracker handshake and framed JSON messages. */
#include "client/tracker/tracker_client.h"

#include "base/error.h"
#include "protocol/tvm/tracker_message.h"

int tracker_client_open(struct tracker_client *client, const struct endpoint *tracker,
                        double timeout)
{
    *client = (struct tracker_client){};
    if (transport_open(&client->transport, tracker, timeout) < 0)
        return -1;
    return transport_queue_copy(&client->transport, &(int32_t){TRACKER_MAGIC}, sizeof(int32_t));
}

void tracker_client_close(struct tracker_client *client)
{
    transport_close(&client->transport);
    buffer_clear(&client->deferred_requests);
}

static int queue_deferred_requests(struct tracker_client *client)
{
    struct buffer *requests = &client->deferred_requests;
    int status =
        transport_queue_copy(&client->transport, buffer_data(requests), buffer_size(requests));
    buffer_clear(requests);
    return status;
}

int tracker_client_send(struct tracker_client *client, json_t *request)
{
    AUTO_FREE char *text = json_dumps(request, JSON_COMPACT);
    json_decref(request);
    if (!text)
        return fail("cannot encode a tracker request: its key is not UTF-8, or memory is out");
    int32_t size = (int32_t)strlen(text);
    if (buffer_try_append(&client->deferred_requests, &size, sizeof size) < 0 ||
        buffer_try_append(&client->deferred_requests, text, (size_t)size) < 0)
        return fail_out_of_memory();
    return client->has_handshake ? queue_deferred_requests(client) : 0;
}

static int receive_handshake(struct tracker_client *client)
{
    struct transport *transport = &client->transport;
    size_t size = buffer_size(&transport->input);
    ssize_t parsed_size = size ? tracker_parse_magic(buffer_data(&transport->input), size) : 0;
    if (parsed_size < 0)
        return fail("%s is not a tracker: it answers in another protocol", transport->peer.text);
    if (parsed_size == 0 && transport->has_input_ended)
        return fail_with_code(
            ERROR_CONNECTION_CLOSED,
            "%s closed the connection before the handshake: either it is not a tracker, "
            "or this peer is not admitted (its log then names the --allow value to use)",
            transport->peer.text);
    if (parsed_size == 0)
        return 0;
    buffer_consume(&transport->input, (size_t)parsed_size);
    client->has_handshake = true;
    return queue_deferred_requests(client);
}

int tracker_client_receive(struct tracker_client *client, json_t **reply)
{
    struct transport *transport = &client->transport;
    if (!client->has_handshake && receive_handshake(client) < 0)
        return -1;
    if (!client->has_handshake)
        return 0;
    size_t size = buffer_size(&transport->input);
    ssize_t parsed_size = size ? tracker_parse_message(buffer_data(&transport->input), size,
                                                       TRACKER_REPLY_SIZE_MAX, reply)
                               : 0;
    if (parsed_size < 0)
        return fail("%s sent an invalid reply: %s", transport->peer.text, get_error_message());
    if (parsed_size == 0 && transport->has_input_ended)
        return fail_with_code(ERROR_CONNECTION_CLOSED, "%s closed the connection",
                              transport->peer.text);
    buffer_consume(&transport->input, (size_t)parsed_size);
    return parsed_size > 0;
}

json_t *query_tracker(const struct endpoint *tracker, double timeout, json_t *request)
{
    __attribute__((cleanup(tracker_client_close))) struct tracker_client client;
    json_auto_t *owned_request = request;
    if (tracker_client_open(&client, tracker, timeout) < 0 ||
        tracker_client_send(&client, json_incref(owned_request)) < 0)
        return nullptr;
    json_t *reply = nullptr;
    while (tracker_client_receive(&client, &reply) == 0) {
        int status = transport_wait(&client.transport, timeout);
        if (status == 0)
            set_error_with_code(ERROR_TIMEOUT, "%s %s", client.transport.peer.text,
                                client.has_handshake ? "did not answer in time"
                                                     : "accepts connections but stays silent");
        if (status <= 0)
            break;
    }
    return reply;
}
