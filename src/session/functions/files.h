/* A session may read any file that the server can, but writes only to its work and data directory.
 */
#pragma once

#include "session/state.h"

/* Sets *result to the file's contents, as bytes. */
int return_file(struct value *result, const char *path);
