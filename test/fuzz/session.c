/* Serves arbitrary bytes as a session, and then as the server does after a worker has died. */
#include "fuzz.h"

#include "base/error.h"
#include "os/workdir.h"
#include "runtime/builtin/builtin.h"

#include "session/functions/functions.h"

#include "session/hop.h"
#include "session/session.h"

#include "slot/abort_notice.h"

/* These replace the real functions, because random input must not connect or start programs. */
int serve_hop(struct session *, const struct value *, int)
{
    return fail("hops are disabled");
}

int serve_popen(struct session *, const struct value *, int)
{
    return fail("hops are disabled");
}

/* Random input must neither run code nor read this machine's files. */
static const struct native *const *get_safe_tables()
{
    static struct native safe_file_functions[16];
    static const struct native *const tables[] = {safe_file_functions, tuning_functions,
                                                  testing_functions, nullptr};
    size_t count = 0;
    for (const struct native *native = file_functions; native->name; native++)
        if (!ends_with(native->name, "download"))
            safe_file_functions[count++] = *native;
    return tables;
}

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    struct workdir directory;
    if (workdir_create(nullptr, &directory) < 0)
        abort();
    int peer_fd, client = open_socket_with_data(data, size, &peer_fd);
    struct session session = {.function_tables = get_safe_tables(),
                              .shared = &(struct shared_state){},
                              .id = "id",
                              .work_directory = directory.path,
                              .runtime = &builtin_runtime};
    session_serve(&session, client, -1);
    handle_table_clear(&session.handles);
    workdir_remove(&directory);
    close(client);
    close(peer_fd);

    run_loop_iterations(0);
    abort_notice_send(open_socket_with_data(data, size, &peer_fd), nullptr, DIALECT_UNKNOWN, "text",
                      "id");
    run_loop_iterations(2);
    close(peer_fd);
    return 0;
}
