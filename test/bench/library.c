/*
 * Times librpcstack with no interpreter around it, and prints medians in seconds.
 *
 *     library start [FLAG...]    starting a stack and stopping it
 *     library vars BYTES         a send and then a get, at the shard in RPCSTACK_VARS
 */
#include <rpcstack/stack.h>
#include <rpcstack/vars.h>

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { RUN_COUNT_MIN = 3, RUN_COUNT_MAX = 20000 };
constexpr double BUDGET_SECONDS = 0.5;

static double get_monotonic_seconds()
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int compare_doubles(const void *a, const void *b)
{
    return *(const double *)a < *(const double *)b ? -1 : 1;
}

static void print_median(int (*work)(void *), void *argument)
{
    static double times[RUN_COUNT_MAX];
    size_t run_count = 0;
    for (double end = get_monotonic_seconds() + BUDGET_SECONDS;
         run_count < RUN_COUNT_MIN ||
         (run_count < RUN_COUNT_MAX && get_monotonic_seconds() < end);) {
        double start = get_monotonic_seconds();
        if (work(argument) < 0)
            errx(1, "%s", rpcstack_error());
        times[run_count++] = get_monotonic_seconds() - start;
    }
    qsort(times, run_count, sizeof *times, compare_doubles);
    printf("%g\n", times[run_count / 2]);
}

static int start_and_stop(void *flags)
{
    rpcstack *stack = rpcstack_start(flags);
    int status = stack ? 0 : -1;
    rpcstack_stop(stack);
    return status;
}

static int send_value(void *value)
{
    rpcstack_vars *vars = rpcstack_vars_instance();
    return rpcstack_vars_send(vars, nullptr, "value", value, 0) < 0 ? -1 : rpcstack_vars_wait(vars);
}

static int get_value(void *value)
{
    rpcstack_vars *vars = rpcstack_vars_instance();
    return rpcstack_vars_get(vars, nullptr, "value", value, 0) < 0 ? -1 : rpcstack_vars_wait(vars);
}

int main(int argc, char **argv)
{
    if (argc >= 2 && strcmp(argv[1], "start") == 0) {
        print_median(start_and_stop, argv + 2);
        return 0;
    }
    int64_t size = argc == 3 ? strtoll(argv[2], nullptr, 10) : 0;
    char *bytes = size > 0 ? malloc((size_t)size) : nullptr;
    if (!bytes)
        errx(2, "usage: library start [FLAG...] | library vars BYTES");
    memset(bytes, 1, (size_t)size);
    rpcstack_var value = {.tensor = {bytes, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &size, nullptr, 0}};
    rpcstack_vars *vars = rpcstack_vars_instance();
    if (!vars || rpcstack_vars_declare(vars, nullptr, "value", &value, nullptr, 0) < 0 ||
        send_value(&value) < 0)
        errx(1, "%s", rpcstack_error());
    print_median(send_value, &value);
    print_median(get_value, &value);
    return rpcstack_vars_complete(vars, 0) < 0;
}
