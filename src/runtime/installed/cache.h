/* Caches compiled code across sessions, in the user's cache directory. Errors are ignored. */
#pragma once

#include "runtime/object.h"

/* `key` includes every input that the bytes depend on. */
bool cache_find_entry(const char *key, struct value *bytes);
void cache_store_entry(const char *key, const struct blob *bytes);
