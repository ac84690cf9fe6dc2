/* Encodes tracker requests, and validates their replies. */
#include "client/tracker/messages.h"

#include "base/error.h"
#include "protocol/tvm/tracker_message.h"

#include <stdio.h>

json_t *encode_lease_request(const char *key, int priority)
{
    return json_pack("[i s s i]", TRACKER_REQUEST, key, "", priority);
}

json_t *encode_targeted_lease_request(json_int_t device_number)
{
    return json_pack("[i {sI}]", TRACKER_PING, QUERY_LEASE_DEVICE, device_number);
}

int decode_lease_grant(json_t *reply, struct lease_grant *grant)
{
    const char *host;
    if (json_unpack(reply, "[i [s i s !]]", &(int){0}, &host, &grant->server.port,
                    &grant->match_key) < 0)
        return fail(json_is_integer(reply) ? "the device has just been lost"
                                           : "the tracker's reply is not a grant");
    snprintf(grant->server.host, sizeof grant->server.host, "%s", host);
    return 0;
}

json_t *encode_key_status_request(const char *key)
{
    return json_pack("[i {ss}]", TRACKER_PING, "key_status", key);
}

bool decode_key_status(json_t *reply, struct key_status *status)
{
    json_t *reason;
    *status = (struct key_status){};
    if (json_unpack(reply, "{si si si si so}", "devices", &status->device_count, "free",
                    &status->free_count, "pending", &status->pending_count, "unavailable",
                    &status->unavailable_count, "reason", &reason) < 0)
        return false;
    status->wait_reason = json_string_value(reason);
    return true;
}

json_t *encode_summary_request()
{
    return json_pack("[i]", TRACKER_SUMMARY);
}

/* Returns an object with the number of servers for each key. */
static json_t *count_servers(json_t *servers)
{
    json_t *counts = json_object(), *server;
    size_t index;
    json_array_foreach (servers, index, server) {
        const char *key;
        if (json_unpack(server, "{ss}", "key", &key) == 0 && (key = skip_prefix(key, "server:")))
            json_object_set_new(counts, key,
                                json_integer(json_integer_value(json_object_get(counts, key)) + 1));
    }
    return counts;
}

int decode_summary(json_t *reply, struct key_status **keys, size_t *key_count)
{
    json_t *queues, *servers, *queue;
    if (json_unpack(reply, "[i {so so}]", &(int){0}, "queue_info", &queues, "server_info",
                    &servers) < 0)
        return fail("the tracker's reply is not a summary");
    json_auto_t *server_counts = count_servers(servers);
    *key_count = 0;
    if (!(*keys = calloc(json_object_size(queues) + 1, sizeof **keys)))
        return fail_out_of_memory();
    const char *key;
    json_object_foreach (queues, key, queue) {
        struct key_status *status = &(*keys)[(*key_count)++];
        status->key = key;
        if (json_unpack(queue, "{si si}", "free", &status->free_count, "pending",
                        &status->pending_count) < 0)
            return fail("the tracker's summary has no counts for key %s", key);
        status->device_count =
            MAX(status->free_count, (int)json_integer_value(json_object_get(server_counts, key)));
    }
    return 0;
}

json_t *encode_device_list_request()
{
    return json_pack("[i {sb}]", TRACKER_PING, QUERY_DEVICES, true);
}

int decode_device_list(json_t *reply, struct device_record **devices, size_t *device_count)
{
    *device_count = json_array_size(reply);
    if (!(*devices = calloc(*device_count + 1, sizeof **devices)))
        return fail_out_of_memory();
    for (size_t i = 0; i < *device_count; i++) {
        struct device_record *device = &(*devices)[i];
        const char *state;
        json_t *last_error = nullptr, *lost_at = nullptr;
        if (json_unpack(json_array_get(reply, i), "{sI ss ss ss ss s?o s?o}", "number",
                        &device->number, "key", &device->key, "name", &device->name, "address",
                        &device->address, "state", &state, "last_error", &last_error, "lost_at",
                        &lost_at) < 0)
            return fail("the tracker's reply is not a list of devices");
        device->state = device_state_parse(state);
        device->last_error = json_string_value(last_error);
        device->lost_at = json_string_value(lost_at);
    }
    return 0;
}
