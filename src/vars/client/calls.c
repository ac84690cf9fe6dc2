/* The public asynchronous calls. */
#include "base/error.h"
#include "vars/client/partition.h"
#include "vars/client/tensor.h"

#include <math.h>

static int init_tensor_request(struct request *request, enum operation operation, const char *name,
                               const DLTensor *tensor, struct iovec *contents)
{
    *request = (struct request){.operation = operation, .name = name};
    if (check_variable_name(name) < 0)
        return -1;
    return describe_tensor(tensor, request, contents) < 0
               ? fail("%s %s: %s", operation_names[operation], name, get_error_message())
               : 0;
}

static int check_has_data(struct iovec contents)
{
    return contents.iov_len > 0 && !contents.iov_base ? fail("the tensor has no data") : 0;
}

/* An omitted member of an initializer is 0, so an explicit zero is RPCSTACK_ZERO, which is -0. */
static bool is_specified(double parameter)
{
    return parameter != 0 || signbit(parameter);
}

static double get_parameter(double parameter, double default_value)
{
    return !is_specified(parameter) ? default_value : parameter == 0 ? 0 : parameter;
}

static int parse_rule(const char *name, enum rule_kind *rule)
{
    for (*rule = RULE_ASSIGN; *rule <= RULE_ADAM; ++*rule)
        if (!name || string_equal(name, rule_names[*rule]))
            return 0;
    return fail("rule must be assign, sgd, adagrad or adam, not '%.64s'", name);
}

static int check_parameters(const rpcstack_var_spec *spec, enum rule_kind rule)
{
    if (!isfinite(spec->rate + spec->beta1 + spec->beta2 + spec->epsilon + spec->scale))
        return fail("rate, beta1, beta2, epsilon and scale must be finite");
    if (rule == RULE_ASSIGN && spec->rate != 0)
        return fail("a rate needs a rule: sgd, adagrad or adam");
    if (rule != RULE_ASSIGN && !is_specified(spec->rate))
        return fail("the rule %s needs a rate", rule_names[rule]);
    if (rule < RULE_ADAM && (is_specified(spec->beta1) || is_specified(spec->beta2)))
        return fail("beta1 and beta2 are for adam, and not for %s", rule_names[rule]);
    if (rule < RULE_ADAGRAD && is_specified(spec->epsilon))
        return fail("epsilon is for adagrad and adam, and not for %s", rule_names[rule]);
    return spec->scale < 0 ? fail("scale must not be negative, but is %g", spec->scale) : 0;
}

static int convert_spec(const rpcstack_var_spec *spec, const struct request *request,
                        struct variable_spec *converted)
{
    enum rule_kind rule;
    if (parse_rule(spec->rule, &rule) < 0 || check_parameters(spec, rule) < 0)
        return -1;
    *converted = (struct variable_spec){
        .is_table = spec->is_table,
        .dtype = request->dtype,
        .shape = request->shape,
        .rule = rule,
        .rate = get_parameter(spec->rate, 0),
        .beta1 = get_parameter(spec->beta1, 0.9),
        .beta2 = get_parameter(spec->beta2, 0.999),
        .epsilon = get_parameter(spec->epsilon, 1e-8),
        .scale = spec->scale,
        .seed = (int64_t)spec->seed,
    };
    return 0;
}

int rpcstack_vars_declare(rpcstack_vars *vars, const char *endpoint, const char *name,
                          const rpcstack_var *first, const rpcstack_var_spec *spec, double timeout)
{
    static const rpcstack_var_spec default_spec;
    spec = spec ? spec : &default_spec;
    struct submission submission = {
        .timeout = timeout, .is_atomic = true, .commit_operation = OPERATION_COMMIT};
    struct request *request = &submission.request;
    struct iovec *contents = &submission.call.payload[0];
    struct variable_spec converted_spec;
    if (init_tensor_request(request, OPERATION_DECLARE, name, &first->tensor, contents) < 0 ||
        describe_offsets(first, request) < 0 ||
        select_shard(vars, endpoint, spec->is_table ? nullptr : name, &submission.shard) < 0 ||
        convert_spec(spec, request, &converted_spec) < 0)
        return -1;
    request->spec = &converted_spec;
    request->is_pinned = endpoint != nullptr;
    if (!contents->iov_base)
        contents->iov_len = 0;
    return submit_request(vars, &submission);
}

static int check_row_count(const rpcstack_var *rows, size_t id_count)
{
    if (rows->tensor.ndim != 2 || (uint64_t)rows->tensor.shape[0] != id_count)
        return fail("the rows must be a matrix with one row for each of the %zu ids", id_count);
    return 0;
}

static int submit_values(rpcstack_vars *vars, enum operation operation, const char *endpoint,
                         const char *name, const rpcstack_var *values, double timeout)
{
    bool is_committed_by_barrier = operation == OPERATION_SEND && !vars->is_async;
    struct submission submission = {.timeout = timeout,
                                    .is_atomic = true,
                                    .commit_operation = is_committed_by_barrier ? OPERATION_NONE
                                                                                : OPERATION_COMMIT};
    struct request *request = &submission.request;
    struct iovec *payload = submission.call.payload;
    if (init_tensor_request(request, operation, name, &values->tensor, &payload[1]) < 0 ||
        check_has_data(payload[1]) < 0 || describe_offsets(values, request) < 0 ||
        select_shard(vars, endpoint, values->ids ? nullptr : name, &submission.shard) < 0)
        return -1;
    if (values->ids) {
        size_t id_count = (size_t)request->shape.extents[0];
        if (check_row_count(values, id_count) < 0)
            return -1;
        payload[0] = (struct iovec){(void *)values->ids, id_count * sizeof(int64_t)};
        request->has_ids = true;
    }
    return submit_partitioned_request(vars, &submission);
}

int rpcstack_vars_send(rpcstack_vars *vars, const char *endpoint, const char *name,
                       const rpcstack_var *gradient, double timeout)
{
    return submit_values(vars, OPERATION_SEND, endpoint, name, gradient, timeout);
}

int rpcstack_vars_load(rpcstack_vars *vars, const char *endpoint, const char *name,
                       const rpcstack_var *values, double timeout)
{
    return submit_values(vars, OPERATION_LOAD, endpoint, name, values, timeout);
}

int rpcstack_vars_set_rate(rpcstack_vars *vars, const char *endpoint, const char *name, double rate,
                           double timeout)
{
    struct submission submission = {{.operation = OPERATION_SET_RATE, .name = name, .rate = rate},
                                    .timeout = timeout,
                                    .is_atomic = true,
                                    .commit_operation = OPERATION_COMMIT};
    if (check_variable_name(name) < 0 ||
        select_shard(vars, endpoint, nullptr, &submission.shard) < 0)
        return -1;
    if (!isfinite(rate) || rate < 0)
        return fail("rate %g must be finite, and not negative", rate);
    return submit_request(vars, &submission);
}

static int store_reply_offsets(struct call *call, struct reply *reply)
{
    return retain_offsets(call->shard->vars, call->name, &reply->offsets, call->context);
}

int rpcstack_vars_get(rpcstack_vars *vars, const char *endpoint, const char *name,
                      rpcstack_var *value, double timeout)
{
    struct submission submission = {.call = {.on_reply = store_reply_offsets, .context = value},
                                    .timeout = timeout};
    struct iovec *contents = &submission.call.reply_payload;
    if (init_tensor_request(&submission.request, OPERATION_GET, name, &value->tensor, contents) <
            0 ||
        check_has_data(*contents) < 0 || select_shard(vars, endpoint, name, &submission.shard) < 0)
        return -1;
    return submit_request(vars, &submission);
}

int rpcstack_vars_prefetch(rpcstack_vars *vars, const char *endpoint, const char *name,
                           const rpcstack_var *ids, rpcstack_var *rows, double timeout)
{
    struct submission submission = {.timeout = timeout};
    struct call *call = &submission.call;
    /* The first call only validates the ids; the request describes the rows. */
    if (init_tensor_request(&submission.request, OPERATION_PREFETCH, name, &ids->tensor,
                            &call->payload[0]) < 0 ||
        init_tensor_request(&submission.request, OPERATION_PREFETCH, name, &rows->tensor,
                            &call->reply_payload) < 0 ||
        check_has_data(call->payload[0]) < 0 || check_has_data(call->reply_payload) < 0 ||
        select_shard(vars, endpoint, nullptr, &submission.shard) < 0)
        return -1;
    if (ids->tensor.dtype.code > kDLUInt || ids->tensor.dtype.bits != 64)
        return fail("ids must be 64-bit integers");
    if (check_row_count(rows, call->payload[0].iov_len / sizeof(int64_t)) < 0)
        return -1;
    rows->levels = ids->levels;
    memcpy(rows->offsets, ids->offsets, sizeof rows->offsets);
    memcpy(rows->offset_counts, ids->offset_counts, sizeof rows->offset_counts);
    return submit_partitioned_request(vars, &submission);
}

static bool are_steps_atomic(const rpcstack_vars *vars)
{
    return vars->shard_count > 1 && !vars->is_async && !vars->is_observer;
}

/*
 * Once one shard has applied a step, every other must be able to, even if this trainer dies. So an
 * operation that ends a trainer's step is first announced to all of them.
 */
static int submit_step_end(rpcstack_vars *vars, struct shard_link *shard,
                           enum operation announcement, enum operation operation, double timeout)
{
    if (!are_steps_atomic(vars))
        return submit_request(
            vars,
            &(struct submission){{.operation = operation}, .shard = shard, .timeout = timeout});
    return submit_request(vars, &(struct submission){{.operation = announcement},
                                                     {.is_irrevocable = true},
                                                     .timeout = timeout,
                                                     .is_atomic = true,
                                                     .commit_operation = operation});
}

int rpcstack_vars_batch_barrier(rpcstack_vars *vars, const char *endpoint, double timeout)
{
    struct shard_link *shard;
    if (check_timeout(timeout) < 0 || select_shard(vars, endpoint, nullptr, &shard) < 0)
        return -1;
    /* Nothing is sent until every shard has been named. */
    int status = shard && are_steps_atomic(vars) ? record_partial_barrier(shard) : 1;
    return status <= 0 ? status
                       : submit_step_end(vars, shard, OPERATION_WILL_ARRIVE,
                                         OPERATION_BATCH_BARRIER, timeout);
}

int rpcstack_vars_fetch_barrier(rpcstack_vars *vars, const char *endpoint, double timeout)
{
    struct submission submission = {{.operation = OPERATION_FETCH_BARRIER}, .timeout = timeout};
    return select_shard(vars, endpoint, nullptr, &submission.shard) < 0
               ? -1
               : submit_request(vars, &submission);
}

int rpcstack_vars_complete(rpcstack_vars *vars, double timeout)
{
    int status = vars->is_observer ? 0
                                   : submit_step_end(vars, nullptr, OPERATION_WILL_COMPLETE,
                                                     OPERATION_COMPLETE, timeout);
    return wait_for_calls(vars) < 0 ? -1 : status;
}
