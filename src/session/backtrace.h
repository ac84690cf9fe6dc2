/* Symbolizes the call stack of a fault, in shared libraries and in images linked in memory. */
#pragma once

#include "os/fault.h"

/* Backtraces of this thread omit the callers of this call's caller. */
void mark_backtrace_base();
/* For a signal handler. Appends to `text` one line at a time, because it may crash itself. */
void write_backtrace(struct fault fault, char *text, size_t capacity);
