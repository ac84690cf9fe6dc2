/* Reads input without consuming it. */
#pragma once

#include "base/util.h"

/* True for a pipe, and for a file that has a size, unlike those under /proc. */
bool can_peek(int fd);
/* Blocks and returns as read() does. */
ssize_t peek_input(int fd, void *data, size_t size);
