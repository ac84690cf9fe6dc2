/*
 * The wire format of `rpcstack exec`: calls of EXEC_FUNCTION(operation, payload) in an ordinary
 * session. Each has one reply, so relays, timeouts and aborts treat them like any other call.
 */
#pragma once

#include "base/util.h"

#define EXEC_FUNCTION "rpcstack.exec"

/* A list is a sequence of NUL-terminated strings. archive.h has the format of a chunk. */
enum exec_operation {
    EXEC_OPEN_INPUTS,   /* takes the list of destinations, relative to the work directory */
    EXEC_WRITE_INPUTS,  /* takes a chunk */
    EXEC_START_PROGRAM, /* takes the list of arguments */
    EXEC_START_MERGED,  /* the same, with one pipe for both outputs, which keeps their order */
    EXEC_EXCHANGE,      /* takes an exchange_request, and returns an exchange_reply */
    EXEC_OPEN_RESULTS,  /* takes the list of paths */
    EXEC_READ_RESULTS,  /* returns a chunk, which is empty after the last */
};

/* The most bytes of a file or of one stream in a message. It fits a core's cache. */
constexpr size_t EXEC_CHUNK_SIZE = KIB(256);

enum { OUTPUT_COUNT = 2 }; /* standard output, then standard error */

/*
 * The client first only peeks at its input, and consumes what the program is reported to have read.
 * So a program that reads little or nothing leaves the rest to the next command of a shell loop.
 */
constexpr size_t PEEKED_INPUT_MAX = KIB(4);

enum input_mode : uint8_t { INPUT_STREAMED, INPUT_PEEKED, INPUT_ENDED };

enum output_mode : uint8_t {
    OUTPUT_READ,
    OUTPUT_PAUSED, /* the client's own stream is full */
    OUTPUT_CLOSED, /* the client's own stream has failed, so the program's fails too */
};

/*
 * The worker defers its reply until it has something to report or the next request arrives. Bytes
 * for standard input follow, unless over EXEC_CHUNK_SIZE earlier ones are not yet reported
 * consumed.
 */
struct exchange_request {
    uint8_t signal; /* to send, or 0. All supported architectures have the same numbers */
    enum input_mode input_mode;
    enum output_mode output_modes[OUTPUT_COUNT];
};

/* The bytes of each output follow, in order. */
struct exchange_reply {
    uint32_t output_sizes[OUTPUT_COUNT];
    uint32_t consumed_input_size; /* since the previous reply */
    uint16_t wait_status;         /* once has_exited is set */
    uint8_t has_exited;
    uint8_t is_finished; /* all output has been reported, and the descendants have been killed */
};
