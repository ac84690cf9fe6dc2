/* Takes samples with the host's clock or with a device's timer. */
#include "session/measure/timer.h"

#include "base/error.h"
#include "os/thread.h"
#include "runtime/registry.h"

#include <math.h>

enum { SAMPLE_COUNT_MAX = 6 };
constexpr double NOTICEABLE_FRACTION = 0.02;
constexpr double PAGE_FAULT_SECONDS = 2e-6;
constexpr double SAMPLE_SECONDS_MIN = 0.5e-3; /* in a shorter one, the clock's own cost shows */
/* A first call of this length is as fast as later ones: nearly, for screening, and fully. */
constexpr double SCREENING_WARM_SECONDS = 2e-3;
constexpr double TIMING_WARM_SECONDS = 20e-3;
constexpr double PRUNING_RATIO = 1.5;
constexpr double AGREEMENT_FRACTION = 0.03;
constexpr double RETRY_SECONDS_MAX = 2;

typedef int time_function(const struct kernel_timer *timer, int64_t call_count, double *seconds);

static DLDevice get_device(const struct kernel_timer *timer)
{
    return (DLDevice){(DLDeviceType)timer->request->device_type, 0};
}

void extend_deadline(const struct kernel_timer *timer, double timeout_count)
{
    *timer->deadline = get_monotonic_seconds() + timeout_count * timer->request->timeout_seconds;
}

static int time_on_host(const struct kernel_timer *timer, int64_t call_count, double *seconds)
{
    double start_time = get_monotonic_seconds();
    for (int64_t i = 0; i < call_count; i++) {
        AUTO_VALUE ignored = {};
        if (function_call(timer->function, timer->args, timer->argument_count, &ignored) < 0)
            return -1;
    }
    if (timer->runtime->control_device(STREAM_SYNC, get_device(timer), &(void *){nullptr}) < 0)
        return -1;
    *seconds = (get_monotonic_seconds() - start_time) / (double)call_count;
    return 0;
}

/* Only the runtime's evaluator can read a GPU's own timer. */
static int time_on_device(const struct kernel_timer *timer, int64_t call_count, double *seconds)
{
    AUTO_VALUE evaluator = {}, times = {};
    struct value zero = INT_VALUE(0), one = INT_VALUE(1);
    extend_deadline(timer, 2); /* the evaluator adds a warm-up call */
    if (CALL_GLOBAL(&evaluator, "runtime.RPCTimeEvaluator", {TYPE_MODULE, .module = timer->module},
                    TEXT_VALUE("main"), INT_VALUE(timer->request->device_type), zero,
                    INT_VALUE(call_count), one, zero, one, zero, one, zero, TEXT_VALUE("")) < 0 ||
        function_call(evaluator.function, timer->args, timer->argument_count, &times) < 0)
        return -1;
    if (times.type != TYPE_BYTES || times.blob->size != sizeof *seconds)
        return fail("the runtime's evaluator returned no time");
    memcpy(seconds, times.blob->data, sizeof *seconds);
    return 0;
}

static int take_sample(const struct kernel_timer *timer, time_function *time_calls,
                       int64_t call_count, struct sample *sample)
{
    AUTO_VALUE ignored = {};
    if (timer->request->flushes_cache &&
        call_global_function("cache_flush_cpu_non_first_arg", timer->args, timer->argument_count,
                             &ignored) < 0)
        return -1;
    extend_deadline(timer, 1);
    struct resource_usage before = get_resource_usage();
    if (time_calls(timer, call_count, &sample->seconds) < 0)
        return -1;
    struct resource_usage after = get_resource_usage();
    double total = sample->seconds * (double)call_count, noticeable = total * NOTICEABLE_FRACTION;
    long preemptions = after.preemptions - before.preemptions;
    long own_preemptions = after.own_preemptions - before.own_preemptions;
    sample->is_cold =
        (double)(after.page_faults - before.page_faults) * PAGE_FAULT_SECONDS > noticeable;
    sample->is_preempted = preemptions > 0;
    /* While a pool thread is descheduled, this one spins, so its own CPU time does not show it. */
    sample->is_descheduled = is_cpu(get_device(timer))
                                 ? total - (after.cpu_seconds - before.cpu_seconds) > noticeable ||
                                       preemptions > own_preemptions
                                 : own_preemptions > 0 && call_count > 1;
    return 0;
}

int time_first_call(const struct kernel_timer *timer, struct sample *sample)
{
    if (take_sample(timer, time_on_host, 1, sample) < 0)
        return -1;
    sample->is_cold |= !is_cpu(get_device(timer));
    return 0;
}

/* A kernel that blocks is always descheduled, so two consecutive times that agree also count. */
static void add_sample(struct timing *timing, struct sample sample, struct sample *previous)
{
    bool agrees = !sample.is_preempted && !previous->is_preempted &&
                  fabs(sample.seconds - previous->seconds) <= AGREEMENT_FRACTION * sample.seconds;
    timing->is_undisturbed |= !sample.is_descheduled || agrees;
    timing->seconds =
        timing->sample_count++ ? MIN(timing->seconds, sample.seconds) : sample.seconds;
    *previous = sample;
}

static bool is_timing_complete(const struct measure_request *request, const struct timing *timing,
                               double elapsed_seconds)
{
    bool is_screening = request->mode == MEASURE_SCREEN;
    if (timing->is_undisturbed && is_screening && request->best_seconds > 0 &&
        timing->seconds > PRUNING_RATIO * request->best_seconds)
        return true;
    if (timing->sample_count < MAX(request->min_sample_count, is_screening ? 2U : 1U))
        return false;
    return timing->is_undisturbed || timing->sample_count >= SAMPLE_COUNT_MAX ||
           (timing->sample_count > 1 && elapsed_seconds > RETRY_SECONDS_MAX);
}

static int64_t count_calls(const struct measure_request *request, double call_seconds)
{
    if (request->flushes_cache)
        return 1;
    double count = ceil(MAX(request->min_sample_seconds, SAMPLE_SECONDS_MIN) / call_seconds);
    return (int64_t)MAX(MIN(count, 1e8), (double)MAX(request->min_call_count, 1U));
}

int complete_timing(const struct kernel_timer *timer, struct sample first, struct timing *timing)
{
    const struct measure_request *request = timer->request;
    time_function *time_calls = is_cpu(get_device(timer)) ? time_on_host : time_on_device;
    double start_time = get_monotonic_seconds() - first.seconds,
           expected = request->expected_seconds;
    int64_t call_count = count_calls(request, expected > 0 ? expected : first.seconds);
    struct sample previous = {.seconds = expected};
    *timing = (struct timing){};
    if (!first.is_cold && call_count == 1 &&
        first.seconds >=
            (request->mode == MEASURE_SCREEN ? SCREENING_WARM_SECONDS : TIMING_WARM_SECONDS))
        add_sample(timing, first, &previous);
    while (!is_timing_complete(request, timing, get_monotonic_seconds() - start_time)) {
        struct sample sample;
        if (take_sample(timer, time_calls, call_count, &sample) < 0)
            return -1;
        timing->has_repeated = true;
        int64_t needed_count = count_calls(request, sample.seconds);
        if (needed_count > 2 * call_count) /* the estimate came from a cold call */
            call_count = needed_count;
        else
            add_sample(timing, sample, &previous);
    }
    return 0;
}
