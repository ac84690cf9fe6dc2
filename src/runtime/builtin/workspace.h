/*
 * Kernels' workspace memory. As in TVM, each thread caches freed blocks, so timings exclude
 * malloc().
 */
#pragma once

#include <stdint.h>

void *workspace_allocate(int device_type, int device_id, uint64_t size, int code, int bits);
int workspace_free(int device_type, int device_id, void *memory);
