/* Declares variables, loads values and sets rates. */
#include "vars/store/apply.h"

#include "base/error.h"
#include "vars/store/gradients.h"

/* Format 1 checkpoints can have parameters that their rule does not use, so those are ignored. */
static bool is_same_rule(const struct variable_spec *old, const struct variable_spec *spec)
{
    return old->rule == spec->rule && (old->rule < RULE_ADAGRAD || old->epsilon == spec->epsilon) &&
           (old->rule < RULE_ADAM || (old->beta1 == spec->beta1 && old->beta2 == spec->beta2));
}

static bool is_compatible_spec(const struct variable *variable, const struct variable_spec *spec)
{
    const struct variable_spec *old = &variable->spec;
    if (!variable_has_type(variable, spec->dtype, &spec->shape) ||
        old->is_table != spec->is_table || old->scale != spec->scale || old->seed != spec->seed)
        return false;
    return variable_adopts_rule(variable, spec) ||
           (is_same_rule(old, spec) && (!variable->job.is_declared || old->rate == spec->rate));
}

static int report_conflicting_spec(const struct variable *variable)
{
    const struct variable_spec *spec = &variable->spec;
    AUTO_FREE char *type = format_tensor_type(spec->dtype, &spec->shape, spec->is_table);
    return fail("variable '%s' is already declared with a different spec: %s, rule %s, rate %.9g, "
                "beta1 %.9g, beta2 %.9g, epsilon %.9g, scale %.9g, seed %ju",
                variable->name, type, rule_names[spec->rule], spec->rate, spec->beta1, spec->beta2,
                spec->epsilon, spec->scale, (uintmax_t)spec->seed);
}

int store_check_declaration(const struct store *store, const struct request *request)
{
    const struct variable_spec *spec = request->spec;
    size_t size;
    if (!spec)
        return fail("field 'spec' is missing");
    if (check_variable_name(request->name) < 0 || variable_check_spec(spec, &size) < 0)
        return -1;
    const struct variable *existing = store_find_variable(store, request->name);
    if (existing && !is_compatible_spec(existing, spec))
        return report_conflicting_spec(existing);
    size_t expected_size = spec->is_table ? 0 : size;
    if (request->payload_size != 0 && request->payload_size != (int64_t)expected_size)
        return fail("the initial value has %jd bytes, but the spec needs %zu",
                    (intmax_t)request->payload_size, expected_size);
    return 0;
}

static void replace_value(struct variable *variable, struct change *change)
{
    block_release(&variable->value);
    variable->value = block_retain(change->block);
    variable_set_offsets(variable, &change->request.offsets);
}

static void set_initial_value(struct variable *variable, struct change *change)
{
    variable->declarer_rank = change_get_rank(change);
    variable->declaration_step = change->request.step;
    if (change->block) {
        replace_value(variable, change);
        return;
    }
    block_unshare(&variable->value);
    if (variable->arithmetic)
        variable->arithmetic->initialize(variable->value->data, variable->element_count,
                                         variable->random_key, variable->spec.scale);
    else
        memset(variable->value->data, 0, variable->size);
}

static struct variable *create_declared_variable(struct store *store, const struct request *request)
{
    struct variable *variable = store_create_variable(store, request->name, request->spec);
    if (!variable)
        return nullptr;
    variable->is_pinned = request->is_pinned;
    if (variable_allocate(variable) == 0)
        return variable;
    store_remove_variable(store, variable);
    return nullptr;
}

static int adopt_rule(struct variable *variable, const struct variable_spec *spec)
{
    if (table_widen_rows(&variable->table, variable_get_row_size(variable, spec->rule)) < 0)
        return -1;
    variable->spec = *spec;
    variable->rate = spec->rate;
    return 0;
}

static int apply_declaration(struct store *store, struct change *change)
{
    const struct request *request = &change->request;
    if (store_check_declaration(store, request) < 0)
        return -1;
    struct variable *variable = store_find_variable(store, request->name);
    bool is_new = !variable;
    if (is_new && !(variable = create_declared_variable(store, request)))
        return -1;
    bool sets_rule = !is_same_rule(&variable->spec, request->spec);
    if (sets_rule && adopt_rule(variable, request->spec) < 0)
        return -1;
    /* An identical declaration preserves the effect of set_rate, so that resuming is bit-exact. */
    bool sets_rate = variable->spec.rate != request->spec->rate;
    if (sets_rate)
        variable->rate = variable->spec.rate = request->spec->rate;
    bool sets_value =
        !variable->spec.is_table && (is_new || change_get_rank(change) < variable->declarer_rank);
    if (sets_value)
        set_initial_value(variable, change);
    variable->job.is_declared = true;
    return is_new || sets_rule || sets_rate || sets_value;
}

static bool apply_load(struct change *change)
{
    struct variable *variable = change->variable;
    variable->declarer_rank = 0;
    if (!variable->spec.is_table)
        replace_value(variable, change);
    change_add_rows(change);
    for (size_t i = 0; i < change->row_count; i++)
        memcpy(table_get_row(&variable->table, change_get_row_indices(change)[i]),
               change_get_rows(change) + i * variable->size, variable->size);
    return true;
}

/*
 * Concurrent calls reach the shards in different orders, so the highest rate_order wins, and then
 * the lowest rank. An asynchronous call to a single shard has no order, and always applies.
 */
static bool apply_rate(const struct change *change)
{
    struct variable *variable = change->variable;
    double order = change->request.rate_order;
    if (!variable)
        return false;
    if (order != 0) {
        if (order < variable->job.rate_order ||
            (order == variable->job.rate_order &&
             change_get_rank(change) > variable->job.rate_setter_rank))
            return false;
        variable->job.rate_order = order;
        variable->job.rate_setter_rank = change_get_rank(change);
    }
    variable->rate = change->request.rate;
    return true;
}

int store_apply_change(struct store *store, struct change *change)
{
    enum operation operation = change->request.operation;
    if (operation == OPERATION_SEND) {
        store_add_gradient(store, change);
        store_apply_gradients(store, 1);
        return true;
    }
    int status = operation == OPERATION_DECLARE ? apply_declaration(store, change)
                 : operation == OPERATION_LOAD  ? apply_load(change)
                                                : apply_rate(change);
    change_recycle(change);
    return status;
}
