/* Converts link messages to and from msgpack arrays. The host validates all that a board sends. */
#include "board/link/messages.h"

#include "base/error.h"
#include "base/text.h"
#include "protocol/message.h"

#include <stdio.h>
#include <syslog.h>

void link_pack_array(json_t *array, struct buffer *bytes)
{
    message_frame(json_pack("{so}", "body", array), bytes);
}

json_t *link_unpack_array(const char *data, size_t size)
{
    json_auto_t *envelope = message_decode(data, size);
    json_t *array;
    return json_unpack(envelope, "{sO}", "body", &array) == 0
               ? array
               : fail_null("a link message of %zu bytes is malformed", size);
}

static json_t *encode_fields(const struct link_message *message)
{
    const struct session_params *params = &message->params;
    const struct session_record *record = &message->record;
    switch (message->kind) {
    case LINK_BEGIN_SESSION:
        return json_pack("[ssf]", params->id, params->peer.text, params->timeout);
    case LINK_ABORT_SESSION:
        return json_pack("[so]", outcome_get_name(message->abort.outcome),
                         json_from_string(message->abort.text));
    case LINK_END_OF_DATA:
        return json_array();
    case LINK_FETCH_FILE:
        return json_pack("[ii]", message->file.bundle_index, message->file.file_index);
    case LINK_SESSION_ENDED:
        return json_pack("[soiiob]", outcome_get_name(record->outcome),
                         json_from_string(record->text), record->load_count,
                         record->failed_load_count, json_from_string(record->last_error),
                         record->has_only_failed_calls);
    case LINK_LOG:
        return json_pack("[io]", message->log.priority, json_from_string(message->log.text));
    default:
        return json_pack("[o]", json_from_string(message->text));
    }
}

void link_message_encode(const struct link_message *message, struct buffer *bytes)
{
    link_pack_array(json_pack("[io]", message->kind, encode_fields(message)), bytes);
}

static int decode_params(json_t *fields, struct session_params *params)
{
    const char *id, *peer;
    *params = (struct session_params){};
    if (json_unpack(fields, "[ssF]", &id, &peer, &params->timeout) < 0)
        return -1;
    snprintf(params->id, sizeof params->id, "%s", id);
    snprintf(params->peer.text, sizeof params->peer.text, "%s", peer);
    return 0;
}

static int decode_record(json_t *fields, struct session_record *record)
{
    const char *outcome;
    json_t *text, *last_error;
    int has_only_failed_calls;
    *record = (struct session_record){};
    if (json_unpack(fields, "[soiiob]", &outcome, &text, &record->load_count,
                    &record->failed_load_count, &last_error, &has_only_failed_calls) < 0)
        return -1;
    record->outcome = outcome_parse(outcome);
    record->text = json_string_value(text);
    record->last_error = json_string_value(last_error);
    record->has_only_failed_calls = has_only_failed_calls;
    return 0;
}

static int decode_fields(json_t *fields, struct link_message *message)
{
    const char *outcome;
    json_t *text;
    switch (message->kind) {
    case LINK_BEGIN_SESSION:
        return decode_params(fields, &message->params);
    case LINK_ABORT_SESSION:
        if (json_unpack(fields, "[so]", &outcome, &text) < 0)
            return -1;
        message->abort.outcome = outcome_parse(outcome);
        message->abort.text = json_string_value(text);
        return 0;
    case LINK_END_OF_DATA:
        return 0;
    case LINK_FETCH_FILE:
        return json_unpack(fields, "[ii]", &message->file.bundle_index, &message->file.file_index);
    case LINK_SLOT_FREE:
    case LINK_FATAL_ERROR:
        return json_unpack(fields, "[s]", &message->text);
    case LINK_RELEASE_CLIENT:
        if (json_unpack(fields, "[o]", &text) < 0)
            return -1;
        message->text = json_string_value(text);
        return 0;
    case LINK_SESSION_ENDED:
        return decode_record(fields, &message->record);
    case LINK_LOG:
        if (json_unpack(fields, "[is]", &message->log.priority, &message->log.text) < 0)
            return -1;
        return message->log.priority < LOG_ERR || message->log.priority > LOG_INFO ? -1 : 0;
    }
    return -1;
}

json_t *link_message_decode(const char *data, size_t size, struct link_message *message)
{
    json_auto_t *array = link_unpack_array(data, size);
    json_t *fields;
    int kind;
    if (json_unpack(array, "[io]", &kind, &fields) < 0)
        return fail_null("a link message of %zu bytes is malformed", size);
    *message = (struct link_message){.kind = (enum link_message_kind)kind};
    return decode_fields(fields, message) == 0
               ? json_incref(array)
               : fail_null("a link message of kind %d has invalid fields", kind);
}
