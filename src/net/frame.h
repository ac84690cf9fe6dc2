/* A frame is a little-endian 32-bit size and that many bytes. */
#pragma once

#include "base/util.h"

enum { FRAME_HEADER_SIZE = 4 };

/* The size of the frame at `data`, header included; 0 if it is incomplete, -1 if invalid. */
ssize_t get_frame_size(const char *data, size_t size, size_t body_size_max);
