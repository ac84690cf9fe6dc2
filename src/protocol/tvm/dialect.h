/* The session protocol's packets. Values have two encodings, which share one protocol version. */
#pragma once

#include "base/buffer.h"
#include "protocol/tvm/value.h"

enum dialect { DIALECT_UNKNOWN, DIALECT_LEGACY /* TVM 0.8 to 0.20 */, DIALECT_FFI };

enum packet_code {
    CODE_SHUTDOWN = 1,
    CODE_INIT_SERVER,
    CODE_CALL,
    CODE_RETURN,
    CODE_EXCEPTION,
    CODE_COPY_FROM_REMOTE,
    CODE_COPY_TO_REMOTE,
    CODE_COPY_ACK,
    CODE_GET_GLOBAL,
    CODE_FREE_HANDLE,
    CODE_SET_DEVICE,
    CODE_GET_ATTRIBUTE,
    CODE_ALLOCATE,
    CODE_FREE_DATA,
    CODE_STREAM_SYNC,
    CODE_COPY_AMONG_REMOTE,
    CODE_ALLOCATE_WITH_SCOPE,
    CODE_CREATE_STREAM,
    CODE_FREE_STREAM,
    CODE_SET_STREAM,
    CODE_CURRENT_STREAM,
};

/* The wire tag of a TYPE_OBJECT in DIALECT_FFI. */
enum { TAG_REMOTE_OBJECT = 115 };

struct __attribute__((packed)) packet_header {
    uint64_t length; /* of the code and the body */
    int32_t code;
};

/* dialect_detect() needs this many bytes of a body, or all of a shorter one. */
enum { DIALECT_PREFIX_SIZE = 48 };

/* DIALECT_UNKNOWN if the request is valid in both dialects. Invalid bytes count as DIALECT_FFI. */
enum dialect dialect_detect(int32_t code, const char *body, size_t size);

/* Appends a Return that clients of both dialects accept for such an ambiguous request. */
void append_neutral_reply(int32_t code, struct buffer *packet);
/* Appends an Exception. One in the wrong dialect crashes the client. */
void append_exception_reply(enum dialect dialect, const char *text, const char *session_id,
                            struct buffer *packet);
