/* The threads that run a kernel's parallel loops. */
#include "runtime/builtin/pool.h"

#include "base/error.h"
#include "os/thread.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { CACHE_LINE = 128 };
enum { MODE_BIG = 1, MODE_LITTLE = -1, MODE_CORE_EACH = -2, MODE_CORES_SHARED = -3 };
enum thread_state { THREAD_IDLE, THREAD_HAS_TASK, THREAD_SLEEPING };

struct pool_thread {
    alignas(CACHE_LINE) atomic_int state;
    pthread_t thread;
};

struct core {
    int id;
    long frequency;
};

static struct {
    struct pool_thread *workers; /* the caller runs task 0, so the first is unused */
    int thread_count, active_count;
    long spin_count;
    struct core cores[CPUS_MAX]; /* the fastest first */
    int core_count, little_count;
    atomic_flag is_busy;

    parallel_task *task;
    void *data;
    struct parallel_group group;
    alignas(CACHE_LINE) atomic_int running_count;
    _Atomic(char *) error;
    alignas(CACHE_LINE) atomic_int arrived_count, barrier_generation;
} pool;

static long get_environment_number(const char *name, long fallback)
{
    const char *text = getenv(name);
    return text ? strtol(text, nullptr, 10) : fallback;
}

static void run_task(int id)
{
    if (pool.task(id, &pool.group, pool.data) != 0)
        free(atomic_exchange(&pool.error, copy_string(get_error_message())));
    pool.running_count--;
}

static void *run_worker(void *argument)
{
    struct pool_thread *worker = argument;
    for (;;) {
        for (long spin = 0; spin < pool.spin_count && worker->state == THREAD_IDLE; spin++)
            sched_yield();
        if (atomic_compare_exchange_strong(&worker->state, &(int){THREAD_IDLE}, THREAD_SLEEPING))
            while (worker->state == THREAD_SLEEPING)
                futex_wait(&worker->state, THREAD_SLEEPING);
        atomic_store_explicit(&worker->state, THREAD_IDLE, memory_order_relaxed);
        run_task((int)(worker - pool.workers));
    }
    return nullptr;
}

static int compare_frequency_descending(const void *left, const void *right)
{
    const struct core *a = left, *b = right;
    return a->frequency == b->frequency ? a->id - b->id : a->frequency < b->frequency ? 1 : -1;
}

static void list_cores()
{
    struct cpus allowed = get_allowed_cpus();
    for (int id = 0; id < CPUS_MAX; id++)
        if (cpus_contain(&allowed, id))
            pool.cores[pool.core_count++] = (struct core){id, get_cpu_max_frequency(id)};
    qsort(pool.cores, (size_t)pool.core_count, sizeof(struct core), compare_frequency_descending);
    long min_frequency = pool.cores[pool.core_count - 1].frequency;
    for (int i = 0; i < pool.core_count; i++)
        pool.little_count +=
            pool.cores[i].frequency == min_frequency && min_frequency != pool.cores[0].frequency;
}

static int get_core_id(int index, bool is_little)
{
    return pool.cores[is_little ? pool.core_count - 1 - index : index].id;
}

static bool is_binding_enabled()
{
    return get_environment_number("TVM_BIND_THREADS", 1) == 1;
}

static void bind_by_frequency(bool is_little, int count)
{
    int suitable_count = is_little ? pool.little_count : pool.core_count - pool.little_count;
    pool.active_count = MAX(1, MIN(pool.thread_count, count ? count : suitable_count));
    if (!is_binding_enabled() || pool.thread_count > pool.core_count)
        return;
    struct cpus set;
    for (int i = 1; i < pool.thread_count; i++) {
        set = (struct cpus){};
        cpus_add(&set, get_core_id(i, is_little));
        set_thread_affinity(pool.workers[i].thread, &set);
    }
    if (pool.thread_count == 1)
        return; /* binding a single thread would put every slot of this host on one core */
    set = (struct cpus){};
    for (int i = 0; i < MIN(pool.thread_count, suitable_count); i++)
        cpus_add(&set, get_core_id(i, is_little));
    set_thread_affinity(pthread_self(), &set);
}

static int bind_to_cpu_list(const struct cpu_list *cpus, bool is_shared, int count)
{
    struct cpus all_cpus, single_cpu;
    all_cpus = (struct cpus){};
    for (int i = 0; i < cpus->count; i++) {
        int index = 0;
        while (index < pool.core_count && pool.cores[index].id != cpus->ids[i])
            index++;
        if (index == pool.core_count)
            return fail("ValueError: CPU %d is not among this server's", cpus->ids[i]);
        cpus_add(&all_cpus, cpus->ids[i]);
    }
    pool.active_count = MIN(pool.thread_count, count ? count : cpus->count);
    if (!is_binding_enabled())
        return 0;
    for (int i = 1; i < pool.thread_count; i++) {
        single_cpu = (struct cpus){};
        cpus_add(&single_cpu, cpus->ids[i % cpus->count]);
        set_thread_affinity(pool.workers[i].thread,
                            is_shared || cpus->count < pool.thread_count ? &all_cpus : &single_cpu);
    }
    set_thread_affinity(pthread_self(), &all_cpus);
    return 0;
}

/* A forked child has none of the threads, so it starts its own. */
static void forget_pool()
{
    memset(&pool, 0, sizeof pool);
}

/* If `requested_count` is 0, the CPU count and the environment decide. */
static void start_pool(int requested_count)
{
    if (pool.workers)
        return;
    pthread_atfork(nullptr, nullptr, forget_pool);
    list_cores();
    long threads = pool.core_count;
#ifdef __x86_64__
    threads /= 2; /* TVM assumes two hardware threads for each core */
#endif
    threads = get_environment_number("OMP_NUM_THREADS", threads);
    threads =
        requested_count ? requested_count : get_environment_number("TVM_NUM_THREADS", threads);
    threads = MIN(MAX(threads, 1), CPUS_MAX);
    pool.spin_count = get_environment_number("TVM_THREAD_POOL_SPIN_COUNT", 300000);
    pool.workers =
        check_allocation(aligned_alloc(CACHE_LINE, (size_t)threads * sizeof(struct pool_thread)));
    for (pool.thread_count = 1; pool.thread_count < threads; pool.thread_count++) {
        struct pool_thread *worker = &pool.workers[pool.thread_count];
        atomic_init(&worker->state, THREAD_IDLE);
        if (pthread_create(&worker->thread, nullptr, run_worker, worker) != 0)
            break;
    }
    bind_by_frequency(false, 0);
}

static int launch_tasks(parallel_task *task, void *data, int size)
{
    start_pool(0);
    if (size < 0 || size > pool.active_count)
        return fail("a kernel requests %d parallel tasks, but there are %d threads", size,
                    pool.active_count);
    pool.task = task;
    pool.data = data;
    pool.group = (struct parallel_group){&pool, size ? size : pool.active_count};
    pool.running_count = pool.group.size;
    for (int i = 1; i < pool.group.size; i++)
        if (atomic_exchange(&pool.workers[i].state, THREAD_HAS_TASK) == THREAD_SLEEPING)
            futex_wake(&pool.workers[i].state);
    run_task(0);
    while (pool.running_count > 0)
        sched_yield();
    if (!pool.error)
        return 0;
    pool.arrived_count = 0;
    AUTO_FREE char *error = atomic_exchange(&pool.error, nullptr);
    return fail("%s", error);
}

int pool_launch(parallel_task *task, void *data, int size)
{
    if (atomic_flag_test_and_set(&pool.is_busy)) /* a nested launch runs serially */
        return size > 1 ? fail("parallel launches of a fixed size cannot nest")
                        : task(0, &(struct parallel_group){nullptr, 1}, data);
    int result = launch_tasks(task, data, size);
    atomic_flag_clear(&pool.is_busy);
    return result;
}

int pool_wait_at_barrier(int, struct parallel_group *group)
{
    if (group->size == 1)
        return 0;
    int barrier_generation = pool.barrier_generation;
    if (++pool.arrived_count == group->size) {
        pool.arrived_count = 0;
        pool.barrier_generation++;
    }
    while (pool.barrier_generation == barrier_generation &&
           !pool.error) /* a task that failed will never arrive */
        sched_yield();
    return 0;
}

int pool_configure(int64_t mode, int64_t count, const struct cpu_list *cpus)
{
    if (count < 0)
        return fail("ValueError: the number of threads, %jd, is negative", (intmax_t)count);
    start_pool(cpus->count);
    int threads = (int)MIN(count, CPUS_MAX);
    if (cpus->count > 0 && (mode == MODE_CORE_EACH || mode == MODE_CORES_SHARED))
        return bind_to_cpu_list(cpus, mode == MODE_CORES_SHARED, threads);
    bool by_frequency = mode == MODE_BIG || mode == MODE_LITTLE;
    bind_by_frequency(mode == MODE_LITTLE, by_frequency || threads ? threads : pool.thread_count);
    return 0;
}

int pool_get_size()
{
    start_pool(0);
    return pool.active_count;
}
