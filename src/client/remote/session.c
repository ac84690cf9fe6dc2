/* Opens and closes sessions, and transfers their files. */
#include "base/error.h"
#include "client/remote/object.h"
#include "client/tracker/lease.h"

#include <math.h>
#include <stdio.h>

enum { TVM_DEFAULT_PRIORITY = 1 };
constexpr double HANDSHAKE_TIMEOUT = 30;

static int check_options(const rpcstack_session_options *options)
{
    if (!options || !options->host || strlen(options->host) >= HOST_MAX)
        return fail("host must be a name or an address of fewer than %d bytes", HOST_MAX);
    if (options->port < 1 || options->port > UINT16_MAX)
        return fail("port %d is not from 1 to %d", options->port, UINT16_MAX);
    if (!options->key && !options->is_server)
        return fail("a tracker needs a key");
    if (!(options->timeout >= 0) || !(options->session_timeout >= 0))
        return fail("timeout and session_timeout must not be negative");
    return 0;
}

static int connect_client(struct session_client *client, const rpcstack_session_options *options)
{
    struct lease_options lease = {{.port = options->port},
                                  options->key ? options->key : "",
                                  MIN(options->priority, INT_MAX - 1) + TVM_DEFAULT_PRIORITY,
                                  options->timeout > 0 ? options->timeout : INFINITY};
    snprintf(lease.tracker.host, sizeof lease.tracker.host, "%s", options->host);
    /* Without a tracker, a client waits for a busy server in the handshake. */
    struct session_options session_options = {
        lease.key, options->is_server ? lease.timeout : HANDSHAKE_TIMEOUT,
        MIN(options->session_timeout, INT32_MAX),
        .interrupt_check = {options->is_interrupted, options->context}};
    if ((options->is_server ? session_client_connect(client, &lease.tracker, &session_options)
                            : open_leased_session(client, &lease, session_options)) < 0)
        return -1;
    client->timeout = INFINITY;
    if (client->dialect == DIALECT_LEGACY)
        return fail("the server at %s is from TVM 0.20 or older, which lacks tvm-ffi; "
                    "run `rpcstack server` there",
                    client->transport.peer.text);
    return session_client_offer_mailboxes(client);
}

rpcstack_session *rpcstack_session_open(const rpcstack_session_options *options)
{
    if (check_options(options) < 0 || track_forks() < 0)
        return nullptr;
    rpcstack_session *session = calloc(1, sizeof *session);
    if (!session)
        return fail_null("cannot open a session: %m");
    session->owner_pid = getpid();
    if (connect_client(&session->client, options) == 0)
        return session;
    rpcstack_session_close(session);
    return nullptr;
}

void rpcstack_session_close(rpcstack_session *session)
{
    if (!session)
        return;
    /* Another thread of the parent may have been changing the session, so a child frees nothing. */
    if (session->owner_pid != getpid()) {
        close_fd(&session->client.transport.fd);
        return;
    }
    session_client_close(&session->client);
    while (session->objects)
        destroy_object(session->objects);
    free(session);
}

int rpcstack_session_upload(rpcstack_session *session, const char *name, const void *data,
                            size_t size)
{
    return check_session(session) < 0
               ? -1
               : session_client_upload(&session->client, name, (struct span){data, size});
}

int rpcstack_session_download(rpcstack_session *session, const char *name, rpcstack_bytes *contents)
{
    struct value result;
    if (check_session(session) < 0 ||
        session_client_call_global(&session->client, "tvm.rpc.server.download", &TEXT_VALUE(name),
                                   1, &result) < 0)
        return -1;
    if (result.type != TYPE_SPAN)
        return fail("the server returned a value of type %d in place of %s", result.type, name);
    *contents = (rpcstack_bytes){result.span->data, result.span->size};
    return 0;
}

rpcstack_object *rpcstack_session_load_module(rpcstack_session *session, const char *path)
{
    if (check_session(session) < 0)
        return nullptr;
    size_t size;
    AUTO_FREE char *contents = read_file(path, &size);
    if (!contents)
        return fail_null("cannot read %s: %m", path);
    /* For a name that it has already loaded, TVM's server would return the earlier library. */
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%u-%s", ++session->module_count, get_basename(path));
    uint64_t handle;
    if (session_client_load_module(&session->client, name, (struct span){contents, size}, &handle) <
        0)
        return nullptr;
    return create_object(session, TYPE_MODULE, handle, nullptr);
}
