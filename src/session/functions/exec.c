/* The device's side of `rpcstack exec`: dispatches its operations, and transfers its files. */
#include "base/error.h"
#include "protocol/exec/archiver.h"
#include "protocol/exec/extractor.h"
#include "session/functions/functions.h"
#include "session/functions/program.h"

static struct {
    struct strings destinations, result_paths;
    struct extractor extractor;
    struct archiver archiver;
} state;

static int decode_list(struct span payload, struct strings *list)
{
    strings_clear(list);
    if (payload.size == 0 || payload.data[payload.size - 1])
        return fail("the payload is not a list of NUL-terminated strings");
    for (size_t offset = 0; offset < payload.size; offset += strlen(payload.data + offset) + 1)
        strings_add(list, payload.data + offset);
    return 0;
}

static int open_inputs(const struct session *session, struct span payload)
{
    extractor_close(&state.extractor);
    state.extractor =
        (struct extractor){EXTRACT_INPUTS, session->work_directory, &state.destinations};
    return decode_list(payload, &state.destinations);
}

static int write_inputs(struct span chunk)
{
    if (state.destinations.count == 0)
        return fail("no inputs are open");
    if (extractor_write_chunk(&state.extractor, chunk.data, chunk.size) == 0)
        return 0;
    extractor_close(&state.extractor);
    strings_clear(&state.destinations); /* so that the chunks in transit are refused */
    return -1;
}

static int open_results(struct span payload)
{
    archiver_close(&state.archiver);
    state.archiver = (struct archiver){&state.result_paths, .records_errors = true};
    return decode_list(payload, &state.result_paths);
}

static int read_results(struct span *reply)
{
    static char chunk[EXEC_CHUNK_SIZE];
    if (state.result_paths.count == 0)
        return fail("no results are open");
    *reply = (struct span){chunk, (size_t)archiver_read_chunk(&state.archiver, chunk)};
    return 0;
}

static int run_operation(const struct invocation *call)
{
    static struct span reply;
    struct session *session = call->context;
    AUTO_STRINGS arguments = {};
    if (call->args[1].type != TYPE_SPAN)
        return fail("the payload must be bytes");
    struct span payload = *call->args[1].span;
    reply = (struct span){"", 0};
    *call->result = (struct value){TYPE_SPAN, .span = &reply};
    switch (call->args[0].integer) {
    case EXEC_OPEN_INPUTS:
        return open_inputs(session, payload);
    case EXEC_WRITE_INPUTS:
        return write_inputs(payload);
    case EXEC_START_PROGRAM:
    case EXEC_START_MERGED:
        return decode_list(payload, &arguments) < 0
                   ? -1
                   : program_start(session, arguments.items,
                                   call->args[0].integer == EXEC_START_MERGED);
    case EXEC_EXCHANGE:
        return program_exchange(&session->connection, payload, &reply);
    case EXEC_OPEN_RESULTS:
        return open_results(payload);
    case EXEC_READ_RESULTS:
        return read_results(&reply);
    default:
        return fail(EXEC_FUNCTION " has no operation %jd", (intmax_t)call->args[0].integer);
    }
}

const struct native exec_functions[] = {{EXEC_FUNCTION, "ib", run_operation}, {}};
