/* The requests and replies of the variable protocol, which rpcstack-vars(7) specifies. */
#pragma once

#include "vars/protocol/shared_memory.h"
#include "vars/protocol/state.h"

enum { VARS_PROTOCOL_VERSION = 2, VARS_NAME_MAX = 255, VARS_RANKS_MAX = 4096 };

constexpr size_t VARS_HEADER_MAX = MIB(4);
constexpr uint64_t VARS_PAYLOAD_MAX = (uint64_t)1 << 38;

enum operation {
    OPERATION_NONE,
    OPERATION_HELLO,
    OPERATION_SURVEY,
    OPERATION_BEGIN,
    OPERATION_JOIN,
    OPERATION_DECLARE,
    OPERATION_SEND,
    OPERATION_LOAD,
    OPERATION_SET_RATE,
    OPERATION_COMMIT,
    OPERATION_WITHDRAW,
    OPERATION_GET,
    OPERATION_PREFETCH,
    OPERATION_VARIABLES,
    OPERATION_IDS,
    OPERATION_WILL_ARRIVE,
    OPERATION_WILL_COMPLETE,
    OPERATION_BATCH_BARRIER,
    OPERATION_FETCH_BARRIER,
    OPERATION_COMPLETE,
    OPERATION_TALLY,
    OPERATION_CHECKPOINT,
    OPERATION_DISCARD,
    OPERATION_PRUNE,
    OPERATION_COUNT,
};

/* Each rule uses the parameters of those before it. */
enum rule_kind { RULE_ASSIGN, RULE_SGD, RULE_ADAGRAD, RULE_ADAM };
enum { RULE_COUNT = RULE_ADAM + 1 };

extern const char *const operation_names[OPERATION_COUNT + 1], *const rule_names[RULE_COUNT + 1];

struct variable_spec {
    bool is_table;
    DLDataType dtype;
    struct shape shape; /* of one row, for a table */
    enum rule_kind rule;
    double rate, beta1, beta2, epsilon, scale;
    int64_t seed;
};

/* Describes a variable without its contents, in a listing or in a checkpoint. */
struct variable_record {
    const char *name;
    const struct variable_spec *spec;
    int64_t update_count, row_count;
    double rate; /* the current one; the spec has the declared one */
    bool is_pinned;
    int64_t declarer_rank;
    struct sequence_offsets offsets;
    double rate_order; /* with the next member, identifies the set_rate that is in effect */
    int64_t rate_setter_rank;
};

struct hello {
    int64_t rank; /* the server copies it from the request */
    int64_t version, rank_count, shard_index, shard_count;
    bool is_observer;
    const char *label; /* identifies the launch, or nullptr */
    bool is_label_unique;
    double clock; /* the client's monotonic clock, on which its deadlines are given */
    const struct shared_memory_offer *shared_memory;
};

struct request {
    int64_t payload_size;
    enum operation operation;
    int64_t rank, step, serial;
    double deadline;
    struct optional_integer payload_offset, reply_offset; /* in the shared memory */
    bool is_joint; /* it goes to every shard, and takes effect on all or on none */

    /* For operations on a variable. */
    const char *name;
    DLDataType dtype;
    struct shape shape;
    struct sequence_offsets offsets;
    bool has_ids, is_pinned;
    const struct variable_spec *spec;
    double rate, rate_order;
    int64_t first_row, row_count;

    /* For opening a handle, and for checkpoints. */
    struct hello hello;
    const struct state *state;
    int64_t job, commit_count, save, oldest_retained_step;
};

struct reply {
    int64_t payload_size;
    const char *error;
    struct optional_integer step, aborted_save;
    struct sequence_offsets offsets;
    bool has_shared_memory, is_async, is_used;
    int64_t job, commit_count, event_count;
    const struct part *saved_part;
    struct part_list parts;
    struct {
        struct variable_record *items;
        size_t count;
    } variables;
};

extern const struct schema request_schema, reply_schema, part_schema, variable_record_schema;

int check_variable_name(const char *name);
