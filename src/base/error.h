/*
 * The one error convention. A function that fails records the cause with fail() and returns -1 or
 * nullptr. Callers propagate it or add context. The caller that knows the destination (the log, the
 * terminal or a remote client) reports get_error_message() once.
 */
#pragma once

#include "base/util.h"

/* The causes that a caller handles specially. */
enum error_code {
    ERROR_OTHER,
    ERROR_UNREACHABLE,       /* no connection could be made */
    ERROR_CONNECTION_CLOSED, /* the peer closed without a reply */
    ERROR_TIMEOUT,           /* the peer did not reply in time */
    ERROR_OUT_OF_MEMORY,
    ERROR_NOT_RUNNING,        /* there is no such stack */
    ERROR_UNSUPPORTED_OBJECT, /* the system's linker may load an object that the loader cannot */
    ERROR_CORRUPT_FILE,       /* a file does not hold what was written to it */
    ERROR_REMOTE_EXCEPTION,   /* a server answered a request with an exception */
    ERROR_INTERRUPTED,        /* the caller's interrupt check ended a wait */
};

/* Sets this thread's error. The pattern may use %m, and get_error_message() may be an argument.
 */
PRINTF(2) void set_error_with_code(enum error_code code, const char *pattern, ...);
const char *get_error_message();
enum error_code get_error_code();

/* Copies the message to *last, and returns whether it changed, so that retries log it once. */
bool is_new_error(char **last);

#define set_error(...) set_error_with_code(ERROR_OTHER, __VA_ARGS__)
#define fail(...) (set_error(__VA_ARGS__), -1)
#define fail_null(...) (set_error(__VA_ARGS__), nullptr)
#define fail_with_code(code, ...) (set_error_with_code(code, __VA_ARGS__), -1)
#define fail_out_of_memory() fail_with_code(ERROR_OUT_OF_MEMORY, "out of memory")
/* Replaces the message, to add context, and keeps the code. */
#define wrap_error(...) fail_with_code(get_error_code(), __VA_ARGS__)
