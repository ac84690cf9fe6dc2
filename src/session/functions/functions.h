/* The tables of built-in functions. Each function's context is its struct session. */
#pragma once

#include "session/state.h"

extern const struct native file_functions[], module_functions[], evaluator_functions[],
    tuning_functions[], testing_functions[], sample_functions[], device_info_functions[],
    exec_functions[], mailbox_functions[];
