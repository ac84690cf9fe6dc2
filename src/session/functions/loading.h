/* Loads a module from a file: in memory if rpcstack's loader can, and otherwise with a compiler. */
#pragma once

#include "session/state.h"

bool is_object_code_path(const char *path);
struct module *load_module_file(const struct session *session, const char *path);

/* The two halves of loading a .o or a .tar, without fallbacks. Linking runs none of its code. */
struct image *link_archive(const char *path);
struct module *load_started_image(const struct session *session, struct image *image,
                                  const char *path);
