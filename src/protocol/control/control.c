/* Encodes and decodes control messages. */
#include "protocol/control/control.h"

#include "base/error.h"
#include "base/text.h"
#include "protocol/message.h"

/* The offsets in struct control of a kind's members, by wire type. 0 means that it has none. */
struct message_format {
    const char *name; /* sent instead of the number, so that another version is never misread */
    size_t number, text, words, document;
};

#define AT(member) offsetof(struct control, member)
#define SELECTION .words = AT(selection.children), .document = AT(selection.device_ids)
#define WORKER .number = AT(worker.server_pid), .document = AT(worker.encoded_options)
#define MEMBER(type, message, offset) (*(type *)((char *)(message) + (offset)))

static const struct message_format formats[CONTROL_KIND_COUNT] = {
    [CONTROL_SETUP] = {"setup", .text = AT(setup.child_name), .document = AT(setup.encoded)},
    [CONTROL_PING] = {"ping"},
    [CONTROL_REPORT_REQUEST] = {"ask-report", .number = AT(report.sequence)},
    [CONTROL_RETIRE] = {"retire"},
    [CONTROL_FORWARD_SIGNAL] = {"pass-signal", .number = AT(signal)},
    [CONTROL_STOP_BY_SIGNAL] = {"stop-by-signal", .number = AT(signal)},
    [CONTROL_REOPEN_LOG] = {"reopen-log", .text = AT(log_file)},
    [CONTROL_DRAIN] = {"drain", SELECTION},
    [CONTROL_RESUME] = {"resume", SELECTION},
    [CONTROL_KICK] = {"kick", SELECTION},
    [CONTROL_FORGET] = {"forget", SELECTION},
    [CONTROL_HEARTBEAT] = {"alive"},
    [CONTROL_READY] = {"ready"},
    [CONTROL_AWAITS_PEER] = {"awaits-peer"},
    [CONTROL_START_PHASE] = {"start-phase", .text = AT(start_phase)},
    [CONTROL_START_DELAY] = {"start-delay"},
    [CONTROL_ADDRESS] = {"address", .number = AT(address.port), .text = AT(address.host)},
    [CONTROL_HOLDS_DATA] = {"holds-data"},
    [CONTROL_IN_SESSION] = {"in-session"},
    [CONTROL_REPORT_PENDING] = {"composing"},
    [CONTROL_REPORT] = {"report", .number = AT(report.sequence), .document = AT(report.document)},
    [CONTROL_ERROR] = {"error", .text = AT(error)},
    [CONTROL_STATUS_REQUEST] = {"ask-status"},
    [CONTROL_RELOAD] = {"reload"},
    [CONTROL_DOWN] = {"down"},
    [CONTROL_STATUS] = {"status", .document = AT(status)},
    [CONTROL_STOPPING] = {"stopping", .number = AT(stop_timeout_seconds)},
    [CONTROL_PREPARE] = {"prepare", WORKER},
    [CONTROL_SESSION] = {"session", WORKER},
};

json_t *strings_encode(const struct strings *list)
{
    json_t *array = json_array();
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, json_from_string(list->items[i]));
    return array;
}

struct strings strings_decode(const json_t *array)
{
    struct strings list = {};
    for (size_t i = 0; i < json_array_size(array); i++) {
        const char *text = json_string_value(json_array_get(array, i));
        if (text)
            strings_add(&list, text);
    }
    return list;
}

json_t *control_encode(const struct control *message)
{
    const struct message_format *format = &formats[message->kind];
    return json_pack(
        "{ss so* so* so* sO*}", "kind", format->name, "number",
        format->number ? json_integer(MEMBER(int64_t, message, format->number)) : nullptr, "text",
        format->text ? json_from_string(MEMBER(char *, message, format->text)) : nullptr, "words",
        format->words ? strings_encode(&MEMBER(struct strings, message, format->words)) : nullptr,
        "document", format->document ? MEMBER(json_t *, message, format->document) : nullptr);
}

static int decode_members(json_t *value, struct control *message)
{
    const struct message_format *format = &formats[message->kind];
    json_int_t number = 0;
    json_t *words = nullptr;
    if ((format->number && json_unpack(value, "{sI}", "number", &number) < 0) ||
        (format->text &&
         json_unpack(value, "{ss}", "text", &MEMBER(char *, message, format->text)) < 0) ||
        (format->words && json_unpack(value, "{so}", "words", &words) < 0))
        return fail("control message '%s' lacks a required member", format->name);
    if (format->number)
        MEMBER(int64_t, message, format->number) = number;
    if (format->words)
        MEMBER(struct strings, message, format->words) = strings_decode(words);
    if (format->document)
        MEMBER(json_t *, message, format->document) = json_object_get(value, "document");
    return 0;
}

int control_decode(json_t *value, struct control *message)
{
    *message = (struct control){.storage = value};
    const char *name = "";
    json_unpack(value, "{ss}", "kind", &name);
    for (int kind = 0; kind < CONTROL_KIND_COUNT; kind++)
        if (string_equal(name, formats[kind].name)) {
            message->kind = (enum control_kind)kind;
            return decode_members(value, message);
        }
    return fail("unsupported control message '%s': the peer is another version of rpcstack; stop "
                "it with TERM, and start it again",
                name);
}

void control_clear(struct control *message)
{
    if (formats[message->kind].words)
        strings_clear(&MEMBER(struct strings, message, formats[message->kind].words));
    json_decref(message->storage);
    *message = (struct control){};
}

int control_send(int socket, const struct control *message, int passed_fd)
{
    return message_send(socket, control_encode(message), passed_fd);
}

int control_receive(int socket, struct control *message, int *passed_fd)
{
    json_t *value = message_receive(socket, passed_fd);
    return value ? control_decode(value, message) : -1;
}
