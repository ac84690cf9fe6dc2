/* Overlaps disk writeback with further writes. */
#pragma once

#include "base/util.h"

/* Call it after each write of a long sequence. Durability still requires fsync(). */
void start_writeback(int file, off_t offset, size_t size);
