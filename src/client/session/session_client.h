/*
 * The client's side of a session, with any server from TVM 0.8 on. These functions never block, and
 * requests may be pipelined. blocking_calls.h has the synchronous operations.
 */
#pragma once

#include "client/transport/transport.h"
#include "protocol/tvm/decode.h"
#include "protocol/tvm/encode.h"

struct session_options {
    const char *key; /* the grant's match key, or the server's key without a tracker */
    double timeout;  /* for connecting, and for each silence in a blocking call; may be INFINITY */
    double session_timeout;    /* the server ends the session after this long; 0 means never */
    double idle_timeout;       /* the same without a request. Only rpcstack's server applies it */
    bool skips_initialization; /* the caller sends InitServer */
    struct interrupt_check interrupt_check; /* for blocking calls */
};

enum session_phase { SESSION_HANDSHAKE, SESSION_INITIALIZING, SESSION_READY };

struct session_client {
    struct transport transport;
    enum session_phase phase;
    enum dialect dialect;
    size_t version_index; /* of the protocol version that InitServer has offered */
    double timeout;
    bool skips_initialization;
    struct packet_reader reader; /* owns the latest reply's values */
    size_t reply_size;           /* still at the front of the input */

    /* For blocking calls. */
    size_t deferred_free_count;
    struct cached_function {
        char name[48];
        uint64_t handle;
    } cached_functions[8];
};

/* Valid until the next session_client_receive(). */
struct session_reply {
    struct value value;    /* or None. A function, module or object has its handle in `integer` */
    uint64_t owner_handle; /* of a returned tensor */
};

/* Starts connecting. The client must be closed even if this fails. */
int session_client_open(struct session_client *client, const struct endpoint *server,
                        const struct session_options *options);
/* Sends Shutdown if nothing else is unsent. */
void session_client_close(struct session_client *client);
/* Parses the transport's input. Returns 1 once the session is ready, 0 until then, or -1. */
int session_client_advance_opening(struct session_client *client);

/* These queue a request. Large final bytes are borrowed until the reply has arrived. */
int session_client_send_packet(struct session_client *client, struct packet *packet);
int session_client_send(struct session_client *client, enum packet_code code,
                        const struct value *arguments, int count);
int session_client_send_call(struct session_client *client, uint64_t function,
                             const struct value *arguments, int count);

/*
 * Parses the transport's input. Returns 1, 0 if it is incomplete, or -1. After an Exception the
 * code is ERROR_REMOTE_EXCEPTION, and the session can continue.
 */
int session_client_receive(struct session_client *client, struct session_reply *reply);
/* Frees the latest reply, so that the transport's input begins with the next. */
void session_client_drop_reply(struct session_client *client);
