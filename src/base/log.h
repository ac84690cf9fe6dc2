/* One line per event, on standard error. If the reader stalls, lines are dropped. */
#pragma once

#include "base/util.h"

#include <jansson.h>
#include <syslog.h>

/* Until this is called, lines have the bare format of a command's error messages. */
void log_open(const char *source, bool errors_only, bool as_json);
/* Redirects standard error to `path`. On failure, standard error is unchanged. */
int log_open_file(const char *path);
/* For a child, whose standard output goes to the log too. */
void log_open_file_with_stdout(const char *path);

/* Passes every later line to `sink` and not to standard error, until the next log_open(). */
void log_redirect(void (*sink)(int priority, const char *message));

/*
 * Writes a prefix of another process's output: unchanged, or one line as a JSON record. Returns the
 * prefix's size, 0 if the line is incomplete, or -1 if the log is not writable.
 */
ssize_t log_write_output(const char *data, size_t size);
/* Counts the lines of output that could not be written. */
void log_drop_output(const char *data, size_t size);

/* Takes ownership of `fields`, an object or nullptr, whose members only the JSON format shows. */
PRINTF(3) void log_line(int priority, json_t *fields, const char *pattern, ...);

#define log_error(...) log_line(LOG_ERR, nullptr, __VA_ARGS__)
#define log_warning(...) log_line(LOG_WARNING, nullptr, __VA_ARGS__)
#define log_info(...) log_line(LOG_INFO, nullptr, __VA_ARGS__)
