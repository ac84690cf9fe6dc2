/* Writes a saved state's values in the safetensors format, in bounded memory. */
#pragma once

#include "vars/checkpoint/catalog.h"

/* Returns the format's header as a new object: each tensor's dtype, shape and data_offsets. */
json_t *safetensors_create_header(const struct catalog *catalog, const struct state *state);
int safetensors_write(int fd, const struct catalog *catalog, const struct state *state);
