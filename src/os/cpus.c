/* CPU sets, through Linux's affinity calls and /sys. */
#include "os/cpus.h"

#include "base/error.h"
#include "base/strings.h"
#include "base/text.h"

#include <fcntl.h>
#include <sched.h>

static_assert(sizeof(struct cpus) == sizeof(cpu_set_t), "struct cpus has the layout of cpu_set_t");

static void read_text(const char *path, char *text, size_t size)
{
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t bytes_read = read(file, text, size - 1);
    text[MAX(bytes_read, 0)] = '\0';
}

int cpus_count(const struct cpus *cpus)
{
    int count = 0;
    for (size_t i = 0; i < COUNT(cpus->bits); i++)
        count += __builtin_popcountll(cpus->bits[i]);
    return count;
}

bool cpus_overlap(const struct cpus *a, const struct cpus *b)
{
    for (size_t i = 0; i < COUNT(a->bits); i++)
        if (a->bits[i] & b->bits[i])
            return true;
    return false;
}

int cpus_parse(const char *text, struct cpus *cpus)
{
    AUTO_STRINGS ranges = split_string(text, ", \t\n");
    *cpus = (struct cpus){};
    for (size_t i = 0; i < ranges.count; i++) {
        const char *range = ranges.items[i];
        const char *dash = strchr(range, '-');
        AUTO_FREE char *start = check_allocation(strndup(range, strcspn(range, "-")));
        long long first, last;
        if (parse_integer(start, 0, CPUS_MAX - 1, &first) < 0 ||
            parse_integer(dash ? dash + 1 : start, first, CPUS_MAX - 1, &last) < 0)
            return fail("'%s' is not a CPU or a range of CPUs, such as 0-3", range);
        for (; first <= last; first++)
            cpus_add(cpus, (int)first);
    }
    return cpus_count(cpus) > 0 ? 0 : fail("'%s' names no CPU", text);
}

struct cpus get_allowed_cpus()
{
    struct cpus allowed = {};
    sched_getaffinity(0, sizeof allowed, (cpu_set_t *)&allowed);
    return allowed;
}

bool is_affinity_restricted()
{
    char text[KIB(4)];
    read_text("/sys/devices/system/cpu/online", text, sizeof text);
    struct cpus online, allowed = get_allowed_cpus();
    return cpus_parse(text, &online) == 0 && cpus_count(&allowed) < cpus_count(&online);
}

void set_thread_affinity(pthread_t thread, const struct cpus *cpus)
{
    pthread_setaffinity_np(thread, sizeof *cpus, (const cpu_set_t *)cpus);
}

char *cpus_format(const struct cpus *cpus)
{
    AUTO_STRINGS numbers = {};
    for (int cpu = 0; cpu < CPUS_MAX; cpu++) {
        AUTO_FREE char *number = cpus_contain(cpus, cpu) ? format_string("%d", cpu) : nullptr;
        if (number)
            strings_add(&numbers, number);
    }
    return join_strings(&numbers, ",");
}

static int compare_topology(const void *left, const void *right)
{
    const struct cpu_topology *a = left, *b = right;
    if (a->speed != b->speed)
        return a->speed < b->speed ? 1 : -1;
    return a->core != b->core ? a->core - b->core : a->id - b->id;
}

/* A core is identified by its first hardware thread. */
static int read_core_id(int cpu)
{
    AUTO_FREE char *path =
        format_string("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    char text[32];
    read_text(path, text, sizeof text);
    return *text ? (int)strtol(text, nullptr, 10) : cpu;
}

struct cpu_order *cpus_read_order()
{
    struct cpu_order *order = NEW(struct cpu_order);
    struct cpus allowed = get_allowed_cpus();
    for (int cpu = 0; cpu < CPUS_MAX; cpu++)
        if (cpus_contain(&allowed, cpu))
            order->items[order->count++] =
                (struct cpu_topology){cpu, read_core_id(cpu), get_cpu_max_frequency(cpu)};
    qsort(order->items, (size_t)order->count, sizeof *order->items, compare_topology);
    return order;
}

bool cpus_get_share(const struct cpu_order *order, const struct cpus *reserved, int index,
                    int count, struct cpus *share)
{
    const struct cpu_topology *pool[CPUS_MAX];
    int pool_size = 0, fast_count = 0, threads_per_core = 0;
    for (int i = 0; i < order->count; i++)
        if (!cpus_contain(reserved, order->items[i].id))
            pool[pool_size++] = &order->items[i];
    if (pool_size == 0 || pool_size < count)
        return false;
    for (int i = 0; i < pool_size; i++) {
        fast_count += (double)pool[i]->speed * 0.9 >= (double)pool[pool_size - 1]->speed;
        threads_per_core += pool[i]->core == pool[0]->core;
    }
    /* Times from slots on big cores and slots on little cores could not be compared. */
    int size = (count > 1 && fast_count >= count ? fast_count : pool_size) / count;
    if (count > 1 && size > threads_per_core)
        size -= size % threads_per_core; /* so that no core is split between two shares */
    *share = (struct cpus){};
    for (int i = index * size; i < (index + 1) * size; i++)
        cpus_add(share, pool[i]->id);
    return true;
}

char *cpus_format_share(int index, int count, const struct cpus *reserved)
{
    AUTO_FREE char *list = cpus_format(reserved);
    return format_string(CPU_SHARE_PREFIX "%d/%d%s%s", index, count, *list ? " except " : "", list);
}

/* Resolves the text of cpus_format_share(), after its prefix. False if there are too few CPUs. */
static bool resolve_share(const char *text, struct cpus *share)
{
    char *end;
    int index = (int)strtol(text, &end, 10);
    int count = *end == '/' ? (int)strtol(end + 1, &end, 10) : 0;
    struct cpus reserved = {};
    if (skip_prefix(end, " except "))
        cpus_parse(skip_prefix(end, " except "), &reserved);
    AUTO_FREE struct cpu_order *order = cpus_read_order();
    return index >= 0 && index < count && cpus_get_share(order, &reserved, index, count, share);
}

int bind_to_cpus(const char *list)
{
    struct cpus requested;
    const char *share = skip_prefix(list, CPU_SHARE_PREFIX);
    if (share && !resolve_share(share, &requested))
        return 0;
    if (!share && cpus_parse(list, &requested) < 0)
        return -1;
    set_thread_affinity(pthread_self(), &requested);
    struct cpus granted = get_allowed_cpus();
    if (memcmp(&requested, &granted, sizeof requested) != 0)
        return fail("cpus: not all of %s are available here", list);
    AUTO_FREE char *count = format_string("%d", cpus_count(&requested));
    return getenv("OMP_NUM_THREADS") ? 0 : setenv("TVM_NUM_THREADS", count, false);
}

long get_cpu_max_frequency(int cpu)
{
    AUTO_FREE char *path =
        format_string("/sys/devices/system/cpu/cpu%d/cpufreq/cpuinfo_max_freq", cpu);
    char text[32];
    read_text(path, text, sizeof text);
    return strtol(text, nullptr, 10);
}

struct boot_id get_boot_id()
{
    struct boot_id id;
    read_text("/proc/sys/kernel/random/boot_id", id.text, sizeof id.text);
    return id;
}
