/*
 * Selects the runtime that matches a session's client. Both generations of TVM define the same
 * symbols, so a process opens at most one.
 */
#pragma once

#include "base/strings.h"
#include "runtime/installed/locate.h"

/*
 * Copies the directories. A single installation is opened now, and one of two when a client selects
 * it.
 */
int runtimes_configure(const struct installations *installations);
/* For --load-library. The libraries are loaded after the runtime. */
int runtimes_add_libraries(const struct strings *libraries);

/* The installed runtime if one is open, otherwise the built-in one. */
const struct runtime *get_open_runtime();
const struct runtime *select_runtime(enum generation generation);
