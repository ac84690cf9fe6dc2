/* The context that every request handler and built-in function receives. */
#pragma once

#include "protocol/tvm/version.h"
#include "runtime/registry.h"
#include "session/connection.h"
#include "session/handles.h"

struct session {
    /* The caller of session_serve() sets these. */
    const char *id;
    const char *work_directory; /* absolute */
    const char *data_directory; /* absolute, or nullptr */
    bool is_retained;           /* the work directory is kept after a crash */
    bool retains_all_files;     /* it is always kept, so removal requests are ignored */
    const struct native *const *function_tables; /* ends with nullptr */
    const struct runtime *runtime;               /* replaced once the dialect is known */
    struct shared_state *shared;
    int task_cache_file; /* outlives the session; see measure/cache.h */

    const struct protocol_version *version; /* nullptr before InitServer */
    enum dialect dialect;
    enum packing packing;  /* the client's, or the runtime's until the client's is known */
    bool is_packing_known; /* a transfer has shown whether the client packs uint1 */
    bool supports_bool;    /* a Boolean in a reply crashes clients before 0.18 */
    struct handle_table handles;
    const struct tensor_view *views; /* of the current request */
    void *streams;                   /* a tsearch() tree of the streams given to the client */
    struct connection connection;
};

/* A relative name is resolved in the work directory. Returns a new string. */
static inline char *resolve_session_path(const struct session *session, const char *name)
{
    return *name == '/' ? copy_string(name) : format_string("%s/%s", session->work_directory, name);
}
