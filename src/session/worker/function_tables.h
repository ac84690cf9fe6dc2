/* The functions that every session provides, whichever runtime it uses. */
#pragma once

#include "runtime/native.h"

/* Ends with nullptr. */
extern const struct native *const session_function_tables[];

/* The static handle (see session/handles.h) of such a function, or 0 for any other name. */
uint64_t get_session_function_handle(const char *name);
bool is_session_function_handle(uint64_t handle);
