/* Records in the shared state which function the worker is running, and where it crashed. */
#pragma once

#include "runtime/object.h"
#include "session/shared_state.h"

/* Call it again after loading a library that installs its own handlers. */
void install_crash_handler(struct shared_state *shared);
/* For a forked child, which inherits the handler. */
void redirect_crash_report(struct shared_state *shared);

/* Like a module's find(), and labels the function with its name and its module's. */
int find_labeled_function(struct module *module, const char *name, bool in_imports,
                          struct value *result);
/* Call it before a function runs, and with nullptr afterwards. */
void record_running_function(struct shared_state *shared, const struct function *function);
