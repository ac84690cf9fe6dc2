/* A variable: a dense tensor, or a table of rows. */
#pragma once

#include "vars/store/optimizer.h"
#include "vars/store/table.h"

#include <uthash.h>

struct variable {
    char *name;
    struct variable_spec spec;           /* as it was declared */
    size_t element_count, size;          /* of the tensor, or of one row; the size is in bytes */
    const struct arithmetic *arithmetic; /* nullptr for a dtype that can only be assigned */
    uint64_t random_key;                 /* from the seed and the name */
    bool is_pinned;                      /* it was declared at a named endpoint */
    double rate;
    int64_t update_count;

    struct budget *budget;
    struct block *value, *optimizer_state;
    struct sequence_offsets offsets;
    struct table table; /* a row's optimizer state follows its values */

    /* Until the initial value is used, a rank below `declarer_rank` may replace it. */
    size_t declarer_rank;
    int64_t declaration_step;
    struct {
        bool is_declared;
        double rate_order; /* with the next member, identifies the set_rate that is in effect */
        size_t rate_setter_rank;
    } job;

    struct change *gradients;     /* for the next update, by rank and then in order of arrival */
    struct block *free_blocks;    /* of earlier gradients */
    struct variable *prev, *next; /* in the store's list of variables with gradients */
    UT_hash_handle hh;
};

/* The size in bytes of a row's values and of the optimizer state that `rule` needs. */
static inline size_t variable_get_row_size(const struct variable *variable, enum rule_kind rule)
{
    return variable->size * (1 + get_optimizer_state_count(rule));
}

/* Whether a declaration of `spec` gives its rule to a table that has been frozen from the start. */
static inline bool variable_adopts_rule(const struct variable *variable,
                                        const struct variable_spec *spec)
{
    return variable->spec.is_table && variable->spec.rule == RULE_SGD && variable->spec.rate == 0 &&
           variable->update_count == 0 && spec->rule != RULE_ASSIGN;
}

/* Checks a spec, and stores the size in bytes of its tensor or of one row. */
int variable_check_spec(const struct variable_spec *spec, size_t *size);
/* A dense variable has no contents until variable_allocate(). */
struct variable *variable_create(const char *name, const struct variable_spec *spec,
                                 struct budget *budget, progress_callback *on_progress);
/* Leaves a dense variable's value uninitialized. */
int variable_allocate(struct variable *variable);
void variable_free(struct variable *variable);

size_t get_offsets_size(const struct sequence_offsets *offsets);
/* Moves `offsets` into the variable. This may exceed the memory limit. */
void variable_set_offsets(struct variable *variable, struct sequence_offsets *offsets);
/* Moves the offsets out of the variable. */
struct sequence_offsets variable_take_offsets(struct variable *variable);
/* The record borrows from the variable. */
struct variable_record variable_get_record(const struct variable *variable);

/* A new string such as "float32 [rows, 8]". */
char *format_tensor_type(DLDataType dtype, const struct shape *shape, bool is_table);
/* For a table, `shape` is that of one row. */
bool variable_has_type(const struct variable *variable, DLDataType dtype,
                       const struct shape *shape);
/* Checks a request's dtype and shape. *row_count becomes 0 for a dense variable. */
int variable_check_tensor(const struct variable *variable, const struct request *request,
                          bool has_ids, size_t *row_count);

/* A row that was never updated is computed, and not stored. */
void variable_read_rows(const struct variable *variable, const int64_t *ids, size_t count,
                        char *rows);
/* Returns the index of the id's row. A new row must have been reserved, and is initialized. */
int64_t variable_add_row(struct variable *variable, int64_t id);
