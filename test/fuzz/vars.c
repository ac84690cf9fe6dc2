/* Up to three trainers of one shard, whose inputs are separated by four bytes of 0xff. */
#include "fuzz.h"

#include "base/log.h"
#include "vars/server/job.h"
#include "vars/server/serve.h"

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    int client_fds[3];
    size_t client_count = 0;
    struct shard shard;
    log_open("fuzz", true, false);
    run_loop_iterations(0);
    shard_init(&shard, size % 2, MIB(1), nullptr);
    for (const char *end = data + size; data < end && client_count < COUNT(client_fds);
         client_count++) {
        const char *separator = memmem(data, (size_t)(end - data), "\xff\xff\xff\xff", 4);
        size_t input_size = (size_t)((separator ? separator : end) - data);
        shard_serve_connection(&shard,
                               open_socket_with_data(data, input_size, &client_fds[client_count]));
        data = separator ? separator + 4 : end;
    }
    run_loop_iterations(4);
    while (client_count > 0)
        close(client_fds[--client_count]);
    while (shard.connections) {
        connections_wake(shard.connections);
        run_loop_iterations(1);
    }
    job_end(&shard);
    shard_set_origin(&shard, nullptr, shard.position);
    store_clear(&shard.store);
    if (shard.budget.used != 0)
        abort();
    return 0;
}
