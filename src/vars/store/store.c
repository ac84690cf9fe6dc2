/* Adds, finds and removes variables. */
#include "vars/store/store.h"

#include "base/error.h"

enum { VARIABLE_COUNT_MAX = 65536 };

struct variable *store_create_variable(struct store *store, const char *name,
                                       const struct variable_spec *spec)
{
    if (store_count_variables(store) == VARIABLE_COUNT_MAX)
        return fail_null("a shard holds at most %d variables", VARIABLE_COUNT_MAX);
    struct variable *variable = variable_create(name, spec, store->budget, store->on_progress);
    if (variable)
        HASH_ADD_STR(store->variables, name, variable);
    return variable;
}

void store_remove_variable(struct store *store, struct variable *variable)
{
    HASH_DEL(store->variables, variable);
    variable_free(variable);
}

struct variable *store_find_variable(const struct store *store, const char *name)
{
    struct variable *variable = nullptr;
    if (name)
        HASH_FIND_STR(store->variables, name, variable);
    return variable;
}

struct variable *store_require_variable(const struct store *store, const char *name)
{
    struct variable *variable = store_find_variable(store, name);
    return variable ? variable : fail_null("no such variable has been declared on this shard");
}

void store_clear(struct store *store)
{
    struct variable *variable = store->variables, *next;
    HASH_CLEAR(hh, store->variables);
    for (; variable; variable = next) {
        next = variable->hh.next;
        variable_free(variable);
    }
}

size_t store_count_variables(const struct store *store)
{
    return HASH_COUNT(store->variables);
}

size_t store_count_rows(const struct store *store)
{
    size_t row_count = 0;
    FOR_EACH_VARIABLE (store, variable)
        row_count += variable->table.row_count;
    return row_count;
}
