/* Lists the tables of a session's own functions. */
#include "session/worker/function_tables.h"

#include "session/functions/functions.h"
#include "session/handles.h"
#include "session/measure/functions.h"

const struct native *const session_function_tables[] = {
    file_functions,        module_functions,  evaluator_functions,
    tuning_functions,      testing_functions, sample_functions,
    device_info_functions, measure_functions, exec_functions,
    mailbox_functions,     nullptr,
};

uint64_t get_session_function_handle(const char *name)
{
    for (const struct native *const *table = session_function_tables; *table; table++)
        if (native_find(*table, name))
            return get_static_handle(name);
    return 0;
}

bool is_session_function_handle(uint64_t handle)
{
    return find_by_static_handle(session_function_tables, handle);
}
