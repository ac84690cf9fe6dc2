/* The key of each member on the wire. Checkpoints store these keys, so they must not change. */
#include "vars/protocol/messages.h"

#include "base/error.h"

const char *const operation_names[OPERATION_COUNT + 1] = {
    [OPERATION_NONE] = "",
    [OPERATION_HELLO] = "hello",
    [OPERATION_SURVEY] = "survey",
    [OPERATION_BEGIN] = "begin",
    [OPERATION_JOIN] = "join",
    [OPERATION_DECLARE] = "declare",
    [OPERATION_SEND] = "send",
    [OPERATION_LOAD] = "load",
    [OPERATION_SET_RATE] = "set_rate",
    [OPERATION_COMMIT] = "commit",
    [OPERATION_WITHDRAW] = "withdraw",
    [OPERATION_GET] = "get",
    [OPERATION_PREFETCH] = "prefetch",
    [OPERATION_VARIABLES] = "variables",
    [OPERATION_IDS] = "ids",
    [OPERATION_WILL_ARRIVE] = "will_arrive",
    [OPERATION_WILL_COMPLETE] = "will_complete",
    [OPERATION_BATCH_BARRIER] = "batch_barrier",
    [OPERATION_FETCH_BARRIER] = "fetch_barrier",
    [OPERATION_COMPLETE] = "complete",
    [OPERATION_TALLY] = "tally",
    [OPERATION_CHECKPOINT] = "checkpoint",
    [OPERATION_DISCARD] = "discard",
    [OPERATION_PRUNE] = "prune",
};

const char *const rule_names[RULE_COUNT + 1] = {"assign", "sgd", "adagrad", "adam"};

#define AT(member) offsetof(struct variable_spec, member)
static const struct field spec_fields[] = {
    {"table", AT(is_table), FIELD_BOOLEAN, FIELD_ALWAYS_ENCODED},
    {"dtype", AT(dtype), FIELD_DTYPE, FIELD_REQUIRED},
    {"shape", AT(shape), FIELD_SHAPE, FIELD_REQUIRED},
    {"rule", AT(rule), FIELD_ENUM, FIELD_REQUIRED, .names = rule_names},
    {"rate", AT(rate), FIELD_REAL, FIELD_ALWAYS_ENCODED},
    {"beta1", AT(beta1), FIELD_REAL, FIELD_ALWAYS_ENCODED},
    {"beta2", AT(beta2), FIELD_REAL, FIELD_ALWAYS_ENCODED},
    {"epsilon", AT(epsilon), FIELD_REAL, FIELD_ALWAYS_ENCODED},
    {"scale", AT(scale), FIELD_REAL, FIELD_ALWAYS_ENCODED},
    {"seed", AT(seed), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
};
static const struct schema spec_schema = DEFINE_SCHEMA(struct variable_spec, spec_fields);
#undef AT

#define AT(member) offsetof(struct variable_record, member)
static const struct field record_fields[] = {
    {"name", AT(name), FIELD_STRING, FIELD_REQUIRED},
    {"spec", AT(spec), FIELD_STRUCT, FIELD_REQUIRED, &spec_schema},
    {"updates", AT(update_count), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"rows", AT(row_count), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"rate", AT(rate), FIELD_REAL, FIELD_ALWAYS_ENCODED},
    {"pinned", AT(is_pinned), FIELD_BOOLEAN, FIELD_ALWAYS_ENCODED},
    {"declarer", AT(declarer_rank), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"offsets", AT(offsets), FIELD_OFFSETS},
    {"rate_order", AT(rate_order), FIELD_REAL},
    {"rate_setter", AT(rate_setter_rank), FIELD_INTEGER},
};
const struct schema variable_record_schema = DEFINE_SCHEMA(struct variable_record, record_fields);
#undef AT

#define AT(member) offsetof(struct state, member)
static const struct field state_fields[] = {
    {"job", AT(job), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"save", AT(save), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"shards", AT(shard_count), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"step", AT(step), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"marks", AT(commit_counts), FIELD_INTEGER_LIST},
};
static const struct schema state_schema = DEFINE_SCHEMA(struct state, state_fields);
#undef AT

#define AT(member) offsetof(struct part, member)
static const struct field part_fields[] = {
    {"job", AT(state.job), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"save", AT(state.save), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"step", AT(state.step), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"shard", AT(shard_index), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"shards", AT(state.shard_count), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"async", AT(is_async), FIELD_BOOLEAN, FIELD_ALWAYS_ENCODED},
    {"marks", AT(state.commit_counts), FIELD_INTEGER_LIST, FIELD_ALWAYS_ENCODED},
    {"doubts", AT(prepared_ranks), FIELD_INTEGER_LIST, FIELD_ALWAYS_ENCODED},
    {"ready", AT(ready_count), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"same_as", AT(same_as), FIELD_STRUCT, .schema = &state_schema},
    {"file", AT(path), FIELD_STRING},
};
const struct schema part_schema = DEFINE_SCHEMA(struct part, part_fields);
#undef AT

#define AT(member) offsetof(struct shared_memory_offer, member)
static const struct field offer_fields[] = {
    {"pid", AT(pid), FIELD_INTEGER, FIELD_REQUIRED},
    {"fd", AT(fd), FIELD_INTEGER, FIELD_REQUIRED},
    {"secret", AT(secret), FIELD_STRING, FIELD_REQUIRED},
};
static const struct schema offer_schema = DEFINE_SCHEMA(struct shared_memory_offer, offer_fields);
#undef AT

#define AT(member) offsetof(struct request, member)
static const struct field request_fields[] = {
    /* The size is first, so that the payload of an invalid request can be skipped. */
    {"size", AT(payload_size), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"at", AT(payload_offset), FIELD_OPTIONAL_INTEGER},
    {"op", AT(operation), FIELD_ENUM, FIELD_REQUIRED, .names = operation_names},
    {"rank", AT(rank), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"step", AT(step), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"serial", AT(serial), FIELD_INTEGER},
    {"deadline", AT(deadline), FIELD_REAL},
    {"reply_at", AT(reply_offset), FIELD_OPTIONAL_INTEGER},
    {"joint", AT(is_joint), FIELD_BOOLEAN},
    {"name", AT(name), FIELD_STRING},
    {"dtype", AT(dtype), FIELD_DTYPE},
    {"shape", AT(shape), FIELD_SHAPE, FIELD_ALWAYS_ENCODED},
    {"offsets", AT(offsets), FIELD_OFFSETS},
    {"ids", AT(has_ids), FIELD_BOOLEAN},
    {"pinned", AT(is_pinned), FIELD_BOOLEAN},
    {"spec", AT(spec), FIELD_STRUCT, .schema = &spec_schema},
    {"rate", AT(rate), FIELD_REAL},
    {"order", AT(rate_order), FIELD_REAL},
    {"from", AT(first_row), FIELD_INTEGER},
    {"count", AT(row_count), FIELD_INTEGER},
    {"version", AT(hello.version), FIELD_INTEGER},
    {"ranks", AT(hello.rank_count), FIELD_INTEGER},
    {"shard", AT(hello.shard_index), FIELD_INTEGER},
    {"shards", AT(hello.shard_count), FIELD_INTEGER},
    {"observer", AT(hello.is_observer), FIELD_BOOLEAN},
    {"label", AT(hello.label), FIELD_STRING},
    {"unique", AT(hello.is_label_unique), FIELD_BOOLEAN},
    {"clock", AT(hello.clock), FIELD_REAL},
    {"window", AT(hello.shared_memory), FIELD_STRUCT, .schema = &offer_schema},
    {"state", AT(state), FIELD_STRUCT, .schema = &state_schema},
    {"job", AT(job), FIELD_INTEGER},
    {"mark", AT(commit_count), FIELD_INTEGER},
    {"save", AT(save), FIELD_INTEGER},
    {"keep", AT(oldest_retained_step), FIELD_INTEGER},
};
const struct schema request_schema = DEFINE_SCHEMA(struct request, request_fields);
#undef AT

#define AT(member) offsetof(struct reply, member)
static const struct field reply_fields[] = {
    {"size", AT(payload_size), FIELD_INTEGER, FIELD_ALWAYS_ENCODED},
    {"error", AT(error), FIELD_STRING},
    {"step", AT(step), FIELD_OPTIONAL_INTEGER},
    {"offsets", AT(offsets), FIELD_OFFSETS},
    {"aborted", AT(aborted_save), FIELD_OPTIONAL_INTEGER},
    {"window", AT(has_shared_memory), FIELD_BOOLEAN},
    {"async", AT(is_async), FIELD_BOOLEAN},
    {"used", AT(is_used), FIELD_BOOLEAN},
    {"job", AT(job), FIELD_INTEGER},
    {"mark", AT(commit_count), FIELD_INTEGER},
    {"events", AT(event_count), FIELD_INTEGER},
    {"saved", AT(saved_part), FIELD_STRUCT, .schema = &part_schema},
    {"parts", AT(parts), FIELD_STRUCT_LIST, .schema = &part_schema},
    {"variables", AT(variables), FIELD_STRUCT_LIST, .schema = &variable_record_schema},
};
const struct schema reply_schema = DEFINE_SCHEMA(struct reply, reply_fields);
#undef AT

int check_variable_name(const char *name)
{
    size_t length = name ? strlen(name) : 0;
    return length > 0 && length <= VARS_NAME_MAX
               ? 0
               : fail("a variable name must have 1 to %d bytes, not %zu", VARS_NAME_MAX, length);
}
