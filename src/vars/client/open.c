/* The public calls that open, query and close a handle. */
#include "base/error.h"
#include "net/connect.h"
#include "os/socket.h"
#include "vars/client/coordinator.h"
#include "vars/client/driver.h"
#include "vars/client/queue.h"
#include "vars/client/tensor.h"
#include "vars/client/transport.h"

#include <stdatomic.h>

constexpr double DEFAULT_TIMEOUT = 120;
enum { CONNECT_RETRY_MICROSECONDS = 100000, CONNECT_ATTEMPT_SECONDS = 4 };

static pthread_mutex_t instance_lock = PTHREAD_MUTEX_INITIALIZER;
static rpcstack_vars *_Atomic instance;

static int parse_endpoints(rpcstack_vars *vars, const char *text)
{
    static const char separators[] = ", \t\r\n";
    while (text && *(text += strspn(text, separators))) {
        struct shard_link *shards =
            reallocarray(vars->shards, vars->shard_count + 1, sizeof *shards);
        if (!shards)
            return fail_out_of_memory();
        vars->shards = shards;
        char *endpoint = strndup(text, strcspn(text, separators));
        if (!endpoint)
            return fail_out_of_memory();
        shards[vars->shard_count++] = (struct shard_link){vars, endpoint, .reader.fd = -1};
        for (size_t i = 0; i + 1 < vars->shard_count; i++)
            if (string_equal(shards[i].endpoint, endpoint))
                return fail("the endpoint %s is listed twice", endpoint);
        text += strlen(endpoint);
    }
    if (vars->shard_count > 0)
        return 0;
    return fail("RPCSTACK_VARS lists no endpoint; set it, or start this program with "
                "`rpcstack run --vars 1 -- ...`");
}

/* Retries until the deadline, since on a cluster the service may start after the trainers. */
static int connect_shard(struct shard_link *shard, double deadline)
{
    struct endpoint endpoint;
    if (endpoint_parse(shard->endpoint, &endpoint) < 0 || !endpoint.port)
        return fail("the endpoint '%s' is not HOST:PORT", shard->endpoint);
    int fd;
    while ((fd = connect_and_wait(
                &endpoint, MIN(deadline - get_monotonic_seconds(), CONNECT_ATTEMPT_SECONDS))) < 0 &&
           get_error_code() == ERROR_UNREACHABLE && get_monotonic_seconds() < deadline)
        usleep(CONNECT_RETRY_MICROSECONDS);
    if (fd < 0)
        return -1;
    /* No keep-alive: a shard stops reading while a request waits, which is not a failure. */
    configure_connection(fd, 0);
    shard->reader.fd = fd;
    return 0;
}

static int connect_shards(rpcstack_vars *vars)
{
    double deadline = get_monotonic_seconds() + vars->timeout;
    for (size_t i = 0; i < vars->shard_count; i++)
        if (connect_shard(&vars->shards[i], deadline) < 0)
            return -1;
    return 0;
}

static rpcstack_vars *open_handle(const char *endpoints, const struct identity *identity,
                                  double timeout)
{
    if (check_timeout(timeout) < 0)
        return nullptr;
    rpcstack_vars *vars = malloc(sizeof *vars);
    if (!vars)
        return fail_null("out of memory");
    *vars = (rpcstack_vars){
        .rank = identity->rank,
        .rank_count = identity->rank_count,
        .timeout = timeout > 0 ? MIN(timeout, TIMEOUT_MAX) : DEFAULT_TIMEOUT,
        .is_observer = identity->rank < 0,
        .owner_pid = getpid(),
    };
    pthread_mutex_init(&vars->lock, nullptr);
    if (parse_endpoints(vars, endpoints ? endpoints : getenv("RPCSTACK_VARS")) == 0 &&
        driver_start(vars) == 0 && connect_shards(vars) == 0 &&
        join_or_begin_job(vars, identity) == 0)
        return vars;
    rpcstack_vars_close(vars);
    return nullptr;
}

rpcstack_vars *rpcstack_vars_open(const char *endpoints, int rank, int ranks, double timeout)
{
    struct identity identity = {rank, ranks};
    if (ranks < 0)
        return fail_null("a job cannot have %d ranks", ranks);
    return identity_read_environment(&identity) < 0 ? nullptr
                                                    : open_handle(endpoints, &identity, timeout);
}

rpcstack_vars *rpcstack_vars_observe(const char *endpoints, double timeout)
{
    return open_handle(endpoints, &(struct identity){-1, 0}, timeout);
}

rpcstack_vars *rpcstack_vars_instance()
{
    pthread_mutex_lock(&instance_lock);
    if (!instance)
        instance = rpcstack_vars_open(nullptr, -1, 0, 0);
    rpcstack_vars *current = instance;
    pthread_mutex_unlock(&instance_lock);
    return current;
}

static void close_shard(struct shard_link *shard)
{
    frame_reader_close(&shard->reader);
    shared_memory_unmap(&shard->shared_memory);
    codec_clear(&reply_schema, &shard->reply);
    free(shard->endpoint);
}

void rpcstack_vars_close(rpcstack_vars *vars)
{
    if (!vars)
        return;
    /* Without instance_lock, which a failing rpcstack_vars_instance() holds when it gets here. */
    atomic_compare_exchange_strong(&instance, &(rpcstack_vars *){vars}, nullptr);
    /* In a forked child the thread is gone, and a shutdown would end the parent's connections. */
    if (getpid() != vars->owner_pid) {
        for (size_t i = 0; i < vars->shard_count; i++)
            close_fd(&vars->shards[i].reader.fd);
        return;
    }
    driver_stop(vars);
    for (size_t i = 0; i < vars->shard_count; i++)
        transport_fail_calls(&vars->shards[i], "the handle was closed");
    for (size_t i = 0; i < vars->shard_count; i++)
        close_shard(&vars->shards[i]);
    free_retained_offsets(vars);
    pthread_mutex_destroy(&vars->lock);
    free(vars->shards);
    free(vars);
}

void rpcstack_vars_copy_inputs(rpcstack_vars *vars)
{
    if (lock_handle(vars) < 0)
        return;
    vars->copies_inputs = true;
    pthread_mutex_unlock(&vars->lock);
}

int rpcstack_vars_rank(const rpcstack_vars *vars)
{
    return vars->rank;
}

int rpcstack_vars_ranks(const rpcstack_vars *vars)
{
    return vars->rank_count;
}

const char *rpcstack_vars_endpoint(const rpcstack_vars *vars, int shard)
{
    return shard >= 0 && (size_t)shard < vars->shard_count ? vars->shards[shard].endpoint : nullptr;
}

int64_t rpcstack_vars_step(rpcstack_vars *vars)
{
    bool is_locked = lock_handle(vars) == 0;
    int64_t step = vars->shards[0].step;
    if (is_locked)
        pthread_mutex_unlock(&vars->lock);
    return step;
}

size_t rpcstack_vars_poll(rpcstack_vars *vars, double seconds)
{
    if (lock_handle(vars) < 0)
        return 0; /* the wait that follows reports the error */
    driver_wait(vars, get_monotonic_seconds() + MAX(seconds, 0));
    size_t outstanding_count = vars->outstanding_count;
    pthread_mutex_unlock(&vars->lock);
    return outstanding_count;
}

int rpcstack_vars_wait(rpcstack_vars *vars)
{
    return wait_for_calls(vars);
}

void rpcstack_vars_interrupt(rpcstack_vars *vars)
{
    if (lock_handle(vars) < 0)
        return;
    transport_shut_down(vars, "the handle was interrupted");
    pthread_mutex_unlock(&vars->lock);
}
