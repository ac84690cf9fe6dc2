/* Forwards another process's output to the log, and keeps its last lines. */
#pragma once

#include "base/log_queue.h"

/* A zero-initialised capture is closed. */
struct output_capture {
    bool is_open;
    /* Optional replacement for the log. Returning false pauses the capture until
     * output_capture_resume(). */
    bool (*forward)(const char *data, size_t size);
    ev_io source;
    struct log_queue log; /* may still hold output after output_capture_close() */
    char tail[1024];
    size_t tail_size;
};

/* Returns the descriptor that the process is to write to, which is the caller's to close. */
int output_capture_open(struct output_capture *capture);
/* Reads what has been written so far, and returns the last lines as a new string. */
char *output_capture_get_last_lines(struct output_capture *capture);
void output_capture_resume(struct output_capture *capture);
/* Ends an unterminated last line, so that the next log line starts in the first column. */
void output_capture_close(struct output_capture *capture);
