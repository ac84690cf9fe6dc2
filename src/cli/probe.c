/* Makes the calls that `doctor` times, and checks their results. */
#include "cli/probe.h"

#include "base/error.h"
#include "client/session/blocking_calls.h"

#define FILE_NAME "rpcstack-doctor"
enum { SAMPLE_RESULT = 42 };

static struct span get_pattern()
{
    static char pattern[KIB(256)];
    if (pattern[1] == 0) /* not yet filled */
        for (size_t i = 0; i < sizeof pattern; i++)
            pattern[i] = (char)(i % 251);
    return (struct span){pattern, sizeof pattern};
}

static int check_pattern(const struct span *received)
{
    struct span expected = get_pattern();
    if (!received || received->size != expected.size ||
        memcmp(received->data, expected.data, expected.size) != 0)
        return fail("the bytes received differ from the %zu bytes sent", expected.size);
    return 0;
}

int probe_upload(struct session_client *client)
{
    return session_client_upload(client, FILE_NAME, get_pattern());
}

int probe_download(struct session_client *client)
{
    const struct value *name = &TEXT_VALUE(FILE_NAME);
    struct value result;
    if (session_client_call_global(client, "tvm.rpc.server.download", name, 1, &result) < 0 ||
        check_pattern(result.type == TYPE_SPAN ? result.span : nullptr) < 0)
        return -1;
    return session_client_call_global(client, "tvm.rpc.server.remove", name, 1, &result);
}

int probe_copy_tensor(struct session_client *client)
{
    struct span pattern = get_pattern();
    AUTO_FREE char *received = check_allocation(malloc(pattern.size));
    struct remote_tensor tensor = {
        {nullptr, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &(int64_t){(int64_t)pattern.size}}};
    if (session_client_allocate_tensor(client, &tensor) < 0 ||
        session_client_write_tensor(client, &tensor, pattern) < 0 ||
        session_client_read_tensor(client, &tensor, received, pattern.size) < 0)
        return -1;
    return check_pattern(&(struct span){received, pattern.size});
}

int probe_run_kernel(struct session_client *client, bool *has_run)
{
    uint64_t function, module;
    struct value result;
    if (session_client_find_function(client, "rpcstack.sample_module", &function) < 0)
        return -1;
    if (!(*has_run = function))
        return 0;
    if (session_client_call(client, function, nullptr, 0, &result) < 0)
        return -1;
    if (result.type != TYPE_SPAN)
        return fail("rpcstack.sample_module returned a value of type %d, not bytes", result.type);
    /* The next request frees the reply. */
    AUTO_FREE char *object = memcpy(check_allocation(malloc(result.span->size + 1)),
                                    result.span->data, result.span->size);
    if (session_client_load_module(client, FILE_NAME ".o", (struct span){object, result.span->size},
                                   &module) < 0 ||
        session_client_find_module_function(client, module, "rpcstack_sample", &function) < 0 ||
        session_client_call(client, function, nullptr, 0, &result) < 0)
        return -1;
    if (result.integer != SAMPLE_RESULT)
        return fail("the kernel returned %jd, expected %d", (intmax_t)result.integer,
                    SAMPLE_RESULT);
    return 0;
}
