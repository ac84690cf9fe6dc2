/* A set of variables by name. */
#pragma once

#include "vars/store/variable.h"

/* Initialize the first two members, and leave the rest zero. */
struct store {
    struct budget *budget;
    progress_callback *on_progress;  /* may be nullptr */
    struct variable *variables;      /* a hash table, in order of creation */
    struct variable *with_gradients; /* a list, so that a step does not visit the others */
};

#define FOR_EACH_VARIABLE(store, each)                                                             \
    for (struct variable * (each) = (store)->variables; (each); (each) = (each)->hh.next)

/* As variable_create(), and adds the variable. The name must be unused. */
struct variable *store_create_variable(struct store *store, const char *name,
                                       const struct variable_spec *spec);
void store_remove_variable(struct store *store, struct variable *variable);
/* Returns nullptr, and sets no error, if there is none or if `name` is nullptr. */
struct variable *store_find_variable(const struct store *store, const char *name);
/* The same, with an error. */
struct variable *store_require_variable(const struct store *store, const char *name);
/* No variable may have gradients. */
void store_clear(struct store *store);

size_t store_count_variables(const struct store *store);
size_t store_count_rows(const struct store *store);
