/* The control messages of the link, as C types. */
#pragma once

#include "base/buffer.h"
#include "slot/slot.h"

enum link_message_kind {
    /* From the host to the agent. */
    LINK_BEGIN_SESSION, /* `params` */
    LINK_ABORT_SESSION, /* `abort` */
    LINK_END_OF_DATA,   /* of the client's requests, or of a file */

    /* From the agent to the host. */
    LINK_FETCH_FILE,     /* `file` */
    LINK_SLOT_FREE,      /* `text` names the runtime */
    LINK_RELEASE_CLIENT, /* no more replies follow; `text` is the client's error, or nullptr */
    LINK_SESSION_ENDED,  /* `record`, without the parameters and duration, which the host knows */
    LINK_LOG,            /* `log` */
    LINK_FATAL_ERROR,    /* `text` */
};

struct link_message {
    enum link_message_kind kind;
    union {
        const char *text;
        struct session_params params;
        struct session_record record;
        struct {
            enum session_outcome outcome;
            const char *text; /* or nullptr */
        } abort;
        struct {
            int bundle_index, file_index;
        } file;
        struct {
            int priority;
            const char *text;
        } log;
    };
};

/* Appends the encoded message behind its 32-bit size. */
void link_message_encode(const struct link_message *message, struct buffer *bytes);
/* Takes the bytes without the size. Returns the value that owns the message's strings. */
json_t *link_message_decode(const char *data, size_t size, struct link_message *message);

/* The same encoding for any array. link_pack_array() takes ownership of it. */
void link_pack_array(json_t *array, struct buffer *bytes);
json_t *link_unpack_array(const char *data, size_t size);
