/* Loads and starts images, binding their undefined symbols to this process's. */
#pragma once

#include "runtime/builtin/helpers.h"
#include "runtime/loader/objects.h"

/*
 * A static program has no dynamic linker, and sets this to the C library symbols that it exports.
 */
extern const struct named_address *static_libc_symbols;

/* Runs none of the code. */
struct image *link_in_memory(const char *path, struct archive_member *members, size_t count);
/* Calls image_start() unless `image` is nullptr, and returns `image`. */
struct image *start_image(struct image *image);
/* With `is_global`, libraries that are loaded later can use this one's symbols. */
struct image *open_library(const char *path, bool is_global);
