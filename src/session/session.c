/* Initializes a session, and dispatches its packets until it ends. */
#include "session/session.h"

#include "base/error.h"
#include "runtime/installed/selection.h"
#include "session/crash.h"
#include "session/hop.h"
#include "session/requests.h"
#include "session/values.h"

#include <stdio.h>

struct loop_state {
    bool is_initialized;
    const struct runtime *started_runtime; /* the one whose start hook has run */
    char *deferred_error;                  /* occurred before the dialect was known */
};

static void send_buffer(struct connection *connection, struct buffer *packet)
{
    connection_begin_reply(connection);
    connection_write(connection, (struct span){buffer_data(packet), buffer_size(packet)},
                     (struct span){});
    connection_end_reply(connection);
    buffer_clear(packet);
}

static void run_hook(const struct runtime *runtime, const char *name)
{
    AUTO_VALUE hook = {}, result = {};
    if (return_object(&hook, runtime->find_function(name)) == 0 &&
        function_call(hook.function, nullptr, 0, &result) < 0)
        fprintf(stderr, "%s failed: %s\n", name, get_error_message());
}

static void set_dialect(struct session *session, enum dialect dialect)
{
    session->shared->dialect = (int)(session->dialect = dialect);
    session->supports_bool = dialect == DIALECT_FFI;
}

static int select_client_runtime(struct session *session, struct loop_state *state)
{
    bool is_legacy = session->dialect == DIALECT_LEGACY;
    enum generation generation = is_legacy ? GENERATION_OLD : GENERATION_CURRENT;
    const struct runtime *runtime = select_runtime(generation);
    session->runtime = runtime ? runtime : session->runtime;
    if (!session->is_packing_known)
        session->packing = is_legacy ? PACKS_NOTHING : session->runtime->packing;

    registry_set_runtime(session->runtime, generation);
    if (runtime && runtime == get_open_runtime() && runtime != state->started_runtime) {
        install_crash_handler(session->shared); /* loading TVM's libraries replaces the handler */
        run_hook(state->started_runtime = runtime, "tvm.rpc.server.start");
    }
    return runtime ? 0 : -1;
}

/* Returns 0 or -1, or an enum session_end if the whole session was relayed to another server. */
static int initialize_session(struct session *session, struct loop_state *state)
{
    const struct span *version_name = decode_string(&session->connection.reader);
    if (!version_name)
        return -1;
    const struct protocol_version *version = find_protocol_version(*version_name);
    if (!version)
        return reject_protocol_version(version_name->data);
    if (state->is_initialized)
        return fail("the session is already initialised");
    session->version = version;
    struct sequence constructor;
    if (read_arguments(session, ARGUMENTS_PLAIN, &constructor) < 0 ||
        check_arguments("a session constructor", "|s.*", constructor.values, constructor.count) < 0)
        return -1;
    const char *name = constructor.count ? constructor.values[0].text : nullptr;
    if (name && string_equal(name, "rpc.Connect"))
        return serve_hop(session, constructor.values + 1, constructor.count - 1);
    if (name && string_equal(name, "rpc.PopenSession"))
        return serve_popen(session, constructor.values + 1, constructor.count - 1);
    if (name && !string_equal(name, "rpc.LocalSession"))
        return fail("there is no session constructor %s; rpcstack has rpc.Connect, "
                    "rpc.PopenSession and rpc.LocalSession",
                    name);
    state->is_initialized = true;
    if (version->always_packs) {
        session->packing = PACKS_ALL;
        session->is_packing_known = true;
    }
    struct buffer reply = {};
    append_neutral_reply(CODE_INIT_SERVER, &reply);
    send_buffer(&session->connection, &reply);
    return 0;
}

static void report_error(struct session *session, struct loop_state *state, int32_t code)
{
    struct buffer reply = {};
    if (session->dialect == DIALECT_UNKNOWN) {
        free(state->deferred_error);
        state->deferred_error = copy_string(get_error_message());
        append_neutral_reply(code, &reply);
    } else {
        append_exception_reply(session->dialect, get_error_message(), session->id, &reply);
    }
    /* Reply first, because the rest of the packet may take long to arrive. */
    send_buffer(&session->connection, &reply);
    connection_skip_packet(&session->connection);
}

static int dispatch_request(struct session *session, struct loop_state *state, int32_t code)
{
    set_error("%s", ""); /* a kernel that fails with no message must not report a stale one */
    if (state->deferred_error && session->dialect != DIALECT_UNKNOWN) {
        AUTO_FREE char *error = state->deferred_error;
        state->deferred_error = nullptr;
        return fail("an earlier request failed: %s", error);
    }
    if (code == CODE_INIT_SERVER)
        return initialize_session(session, state);
    return state->is_initialized ? handle_request(session, code)
                                 : fail("InitServer must come first");
}

static enum session_end serve_request(struct session *session, struct loop_state *state)
{
    struct connection *connection = &session->connection;
    int32_t code;
    int status = connection_next_packet(connection, &code);
    if (status == 0 || (status > 0 && code == CODE_SHUTDOWN))
        return status ? END_COMPLETED : END_DISCONNECTED;
    /* After an invalid length the framing is lost, so the session ends. */
    if (status > 0)
        status = check_request_size(code, connection->reader.remaining);
    struct span prefix;
    bool was_unknown = session->dialect == DIALECT_UNKNOWN;
    if (status >= 0 && was_unknown && (status = connection_peek(connection, &prefix)) == 0)
        set_dialect(session, dialect_detect(code, prefix.data, prefix.size));
    if (status < 0)
        return connection->is_broken ? END_DISCONNECTED : END_PROTOCOL_ERROR;

    bool is_newly_detected = was_unknown && session->dialect != DIALECT_UNKNOWN;
    status = is_newly_detected && select_client_runtime(session, state) < 0
                 ? -1
                 : dispatch_request(session, state, code);
    packet_reader_clear(&connection->reader);
    session->views = nullptr;
    if (status < 0 && !connection->is_broken)
        report_error(session, state, code);
    return status > 0              ? (enum session_end)status
           : connection->is_broken ? END_DISCONNECTED
                                   : END_NONE;
}

void session_serve(struct session *session, int client, int shared_file)
{
    struct shared_state *shared = session->shared;
    struct loop_state state = {.started_runtime = session->runtime};
    session->packing = session->runtime->packing;
    registry_set_functions(session->function_tables, session);
    registry_set_runtime(session->runtime, GENERATION_CURRENT);
    connection_open(&session->connection, client, shared, shared_file);
    run_hook(state.started_runtime, "tvm.rpc.server.start");
    enum session_end end;
    while ((end = serve_request(session, &state)) == END_NONE)
        continue;
    snprintf(shared->reason, sizeof shared->reason, "%.255s", get_error_message());
    if (end == END_PROTOCOL_ERROR && session->dialect == DIALECT_UNKNOWN)
        set_dialect(session, DIALECT_FFI); /* no real client gets here, so either dialect works */
    if (end != END_PROTOCOL_ERROR)
        run_hook(state.started_runtime, "tvm.rpc.server.shutdown");
    free(state.deferred_error);
    shared->end = (int)end;
}
