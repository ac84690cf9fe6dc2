/*
 * Runs the measurement scheduler in a seeded discrete-event simulation of a farm, with noise,
 * drift, mixed speeds, outages, drains, faulty boards and competing tuners.
 */
#include "unit.h"

#include "tuning/scheduler.h"

#include <math.h>
#include <stdio.h>

enum { BOARDS_MAX = 16, TUNERS_MAX = 3, BATCH_MAX = 64, BATCHES_MAX = 3, NONE = -1 };
constexpr double TICK_SECONDS = 0.25;
constexpr double HANG_SECONDS = 3600;

enum kernel_fault { KERNEL_CORRECT, KERNEL_CRASHES, KERNEL_WRONG, KERNEL_KILLS_BOARD };
enum board_fault { BOARD_CORRECT, BOARD_CANNOT_LOAD, BOARD_MISCOMPUTES };

struct scenario {
    int board_count, tuner_count, batch_size, batch_count;
    double noise, outlier_probability;
    double drift_interval, outage_interval; /* mean seconds between events on a board; 0 is never */
    double kernel_fault_probability;
    int faulty_board_count;
    bool has_mixed_speeds, has_drains, shares_process, lacks_reference, kernels_sleep;
};

struct kernel {
    double seconds, recorded_seconds;
    enum kernel_fault fault;
    bool was_screened_in_isolation;
};

struct board {
    double slowdown, throttle, next_drift_time, next_outage_time, available_time;
    enum board_fault fault;
    int holder;
    double job_end_time; /* INFINITY while idle */
};

struct tuner {
    struct scheduler *scheduler; /* nullptr between batches */
    struct kernel kernels[BATCHES_MAX * BATCH_MAX], *baseline;
    int finished_batch_count;
    double resume_time, request_time; /* the latter is INFINITY without a request */
    double relative_times[BOARDS_MAX];
};

struct simulation {
    struct scenario scenario;
    unsigned short seed[3];
    double time;
    struct board boards[BOARDS_MAX];
    struct tuner tuners[TUNERS_MAX];
    int round_trip_count;
};

static double draw_uniform(struct simulation *simulation, double low, double high)
{
    return low + (high - low) * erand48(simulation->seed);
}

static bool draw_boolean(struct simulation *simulation, double probability)
{
    return draw_uniform(simulation, 0, 1) < probability;
}

static int draw_integer(struct simulation *simulation, int low, int high)
{
    return (int)draw_uniform(simulation, low, high + 1);
}

static double draw_normal(struct simulation *simulation)
{
    double radius = sqrt(-2 * log(1 - draw_uniform(simulation, 0, 1)));
    return radius * cos(draw_uniform(simulation, 0, 2 * M_PI));
}

static double draw_event_time(struct simulation *simulation, double mean_interval)
{
    return mean_interval
               ? simulation->time - mean_interval * log(1 - draw_uniform(simulation, 0, 1))
               : INFINITY;
}

static struct simulation *create_simulation(int seed)
{
    struct simulation *simulation = calloc(1, sizeof *simulation);
    assert_non_null(simulation);
    simulation->seed[1] = (unsigned short)(seed * 40503);
    simulation->seed[2] = (unsigned short)seed;
    draw_normal(simulation); /* the first values of adjacent seeds are correlated */
    return simulation;
}

/* A third of the kernels are within 30% of the task's optimum, as late in a real search. */
static void create_kernels(struct simulation *simulation, struct tuner *tuner)
{
    const struct scenario *scenario = &simulation->scenario;
    double optimum = exp(draw_uniform(simulation, log(1e-4), log(2e-2)));
    for (int i = 0; i < scenario->batch_count * scenario->batch_size; i++) {
        double spread = draw_boolean(simulation, 1 / 3.0) ? 0.3 : 3;
        struct kernel *kernel = &tuner->kernels[i];
        kernel->seconds = optimum * exp(draw_uniform(simulation, 0, spread));
        if (draw_boolean(simulation, scenario->kernel_fault_probability)) {
            kernel->fault =
                (enum kernel_fault)draw_integer(simulation, KERNEL_CRASHES, KERNEL_KILLS_BOARD);
            kernel->seconds /= 2;
        }
    }
}

static void set_scenario(struct simulation *simulation, struct scenario scenario)
{
    simulation->scenario = scenario;
    for (int i = 0; i < scenario.board_count; i++) {
        struct board *board = &simulation->boards[i];
        *board = (struct board){1, 1, .holder = NONE, .job_end_time = INFINITY};
        if (scenario.has_mixed_speeds && draw_boolean(simulation, 0.5))
            board->slowdown = exp(draw_uniform(simulation, 0, 2));
        board->next_drift_time = draw_event_time(simulation, scenario.drift_interval);
        board->next_outage_time = draw_event_time(simulation, scenario.outage_interval);
        if (i < scenario.faulty_board_count)
            board->fault = draw_boolean(simulation, 0.5) ? BOARD_CANNOT_LOAD : BOARD_MISCOMPUTES;
    }
    for (int i = 0; i < scenario.tuner_count; i++) {
        create_kernels(simulation, &simulation->tuners[i]);
        simulation->tuners[i].request_time = INFINITY;
        for (int j = 0; j < BOARDS_MAX; j++)
            simulation->tuners[i].relative_times[j] = 1;
    }
}

static struct kernel *get_kernel(struct simulation *simulation, struct tuner *tuner, int index)
{
    int batch_size = simulation->scenario.batch_size;
    return index == batch_size ? tuner->baseline
                               : &tuner->kernels[tuner->finished_batch_count * batch_size + index];
}

static void release_board(struct simulation *simulation, int index, const char *loss_message)
{
    struct board *board = &simulation->boards[index];
    if (board->holder != NONE)
        scheduler_disconnect(simulation->tuners[board->holder].scheduler, index, loss_message,
                             simulation->time);
    board->holder = NONE;
    board->job_end_time = INFINITY;
    board->available_time = fmax(board->available_time, simulation->time + 0.002);
}

static void start_job(struct simulation *simulation, int index)
{
    struct board *board = &simulation->boards[index];
    struct tuner *tuner = &simulation->tuners[board->holder];
    const struct job *job = scheduler_get_job(tuner->scheduler, index, 0);
    board->job_end_time = INFINITY;
    if (!job)
        return;
    double seconds =
        get_kernel(simulation, tuner, job->candidate)->seconds * board->slowdown * board->throttle;
    /* The device makes one call if that is long and conclusive, and otherwise at least two. */
    bool is_single_call = job->kind != JOB_SCREENING ? seconds >= 0.02
                                                     : !simulation->scenario.kernels_sleep &&
                                                           seconds > 1.5 * job->expected_seconds;
    double duration = is_single_call ? seconds : fmax(2 * seconds, 0.005);
    board->job_end_time =
        simulation->time + 0.001 + (board->fault == BOARD_CANNOT_LOAD ? 0 : duration);
}

static struct job_result run_job(struct simulation *simulation, struct board *board,
                                 const struct job *job, struct kernel *kernel)
{
    const struct scenario *scenario = &simulation->scenario;
    struct job_result result = {.error_message = "injected",
                                .is_isolated =
                                    !scenario->shares_process || job->needs_fresh_process,
                                .output_class = NO_OUTPUT_CLASS};
    result.seconds = kernel->seconds * board->slowdown * board->throttle *
                     exp(scenario->noise * draw_normal(simulation));
    if (draw_boolean(simulation, scenario->outlier_probability)) {
        result.seconds *= draw_uniform(simulation, 1.1, 2);
        result.is_disturbed = draw_boolean(simulation, 0.9);
    }
    bool is_wrong = kernel->fault == KERNEL_WRONG || board->fault == BOARD_MISCOMPUTES;
    bool is_corrupted = !result.is_isolated && draw_boolean(simulation, 0.1);
    if (kernel->fault == KERNEL_CRASHES || board->fault == BOARD_CANNOT_LOAD)
        result.outcome = JOB_FAILED;
    else if (job->kind == JOB_SCREENING && scenario->lacks_reference)
        result.output_class = is_corrupted ? 4
                                           : (kernel->fault == KERNEL_WRONG) +
                                                 2 * (board->fault == BOARD_MISCOMPUTES);
    else if (job->kind == JOB_SCREENING && is_wrong)
        result.outcome = JOB_WRONG_RESULT;
    if (job->kind == JOB_SCREENING)
        kernel->was_screened_in_isolation |= result.is_isolated;
    return result;
}

static void finish_job(struct simulation *simulation, int index)
{
    struct board *board = &simulation->boards[index];
    struct tuner *tuner = &simulation->tuners[board->holder];
    const struct job *job = scheduler_get_job(tuner->scheduler, index, 0);
    struct kernel *kernel = get_kernel(simulation, tuner, job->candidate);
    if (kernel->fault == KERNEL_KILLS_BOARD) {
        board->available_time = simulation->time + 0.5;
        release_board(simulation, index, "killed");
        return;
    }
    struct job_result result = run_job(simulation, board, job, kernel);
    scheduler_report(tuner->scheduler, index, &result, simulation->time);
    start_job(simulation, index);
}

/* An outage hits one board or all of them. The last board is never drained. */
static void begin_outage(struct simulation *simulation, int index)
{
    int count = simulation->scenario.board_count;
    if (simulation->scenario.has_drains && index < count - 1 && draw_boolean(simulation, 0.3)) {
        simulation->boards[index].available_time = INFINITY;
        return;
    }
    bool is_total = draw_boolean(simulation, 1.0 / count);
    for (int i = is_total ? 0 : index; i < (is_total ? count : index + 1); i++) {
        struct board *board = &simulation->boards[i];
        board->available_time =
            fmax(board->available_time, simulation->time + draw_uniform(simulation, 0.1, 5));
        release_board(simulation, i, "outage");
    }
}

static void update_board(struct simulation *simulation, int index)
{
    struct board *board = &simulation->boards[index];
    if (board->job_end_time <= simulation->time)
        finish_job(simulation, index);
    if (board->next_drift_time <= simulation->time) {
        board->throttle = board->throttle > 1 ? 1 : draw_uniform(simulation, 1.05, 2);
        board->next_drift_time = draw_event_time(simulation, simulation->scenario.drift_interval);
    }
    if (board->next_outage_time <= simulation->time) {
        begin_outage(simulation, index);
        board->next_outage_time = draw_event_time(simulation, simulation->scenario.outage_interval);
    }
}

static void begin_batch(struct simulation *simulation, struct tuner *tuner)
{
    /* Without drains every board comes, so a deadlock must not end with the grace period. */
    tuner->scheduler = scheduler_create(&(struct scheduler_options){
        simulation->scenario.batch_size, tuner->baseline ? tuner->baseline->recorded_seconds : 0,
        BOARDS_MAX, simulation->scenario.has_drains ? 30 : 2 * HANG_SECONDS, 0.005});
    for (int i = 0; i < simulation->scenario.board_count; i++)
        assert_int_equal(scheduler_add_device(tuner->scheduler, tuner->relative_times[i]), i);
}

static void finish_batch(struct simulation *simulation, struct tuner *tuner)
{
    for (int i = 0; i < simulation->scenario.board_count; i++) {
        if (simulation->boards[i].holder == tuner - simulation->tuners)
            release_board(simulation, i, nullptr);
        tuner->relative_times[i] = scheduler_get_relative_time(tuner->scheduler, i);
    }
    for (int i = 0; i < simulation->scenario.batch_size; i++) {
        struct kernel *kernel = get_kernel(simulation, tuner, i);
        kernel->recorded_seconds = scheduler_get_seconds(tuner->scheduler, i);
        assert_true(isfinite(kernel->recorded_seconds));
        assert_int_equal(kernel->recorded_seconds > 0, !scheduler_get_error(tuner->scheduler, i));
        if (kernel->recorded_seconds > 0 &&
            (!tuner->baseline || kernel->recorded_seconds < tuner->baseline->recorded_seconds))
            tuner->baseline = kernel;
    }
    scheduler_destroy(tuner->scheduler);
    tuner->scheduler = nullptr;
    tuner->request_time = INFINITY;
    if (++tuner->finished_batch_count == simulation->scenario.batch_count)
        tuner->resume_time = INFINITY;
    else
        tuner->resume_time = simulation->time + draw_uniform(simulation, 0.1, 20);
}

static void update_tuner(struct simulation *simulation, struct tuner *tuner)
{
    if (!tuner->scheduler && tuner->resume_time <= simulation->time)
        begin_batch(simulation, tuner);
    if (!tuner->scheduler)
        return;
    int farm_size = 0;
    for (int i = 0; i < simulation->scenario.board_count; i++)
        farm_size += simulation->boards[i].available_time < simulation->time + 0.01;
    scheduler_set_farm_size(tuner->scheduler, farm_size);
    if (scheduler_update(tuner->scheduler, simulation->time)) {
        finish_batch(simulation, tuner);
        return;
    }
    for (int i = 0; i < simulation->scenario.board_count; i++) {
        struct board *board = &simulation->boards[i];
        if (board->holder != tuner - simulation->tuners || isfinite(board->job_end_time))
            continue;
        int job_count = scheduler_assign(tuner->scheduler, i, simulation->time);
        simulation->round_trip_count += job_count > 0;
        if (job_count == SCHEDULER_RELEASE) {
            tuner->request_time = INFINITY;
            release_board(simulation, i, nullptr);
        } else {
            start_job(simulation, i);
        }
    }
    if (scheduler_count_needed_leases(tuner->scheduler) > 0)
        tuner->request_time = fmin(tuner->request_time, simulation->time);
}

/* As the tracker does, grants the board that has been free the longest to the oldest request. */
static bool grant_board(struct simulation *simulation)
{
    struct tuner *tuner = &simulation->tuners[0];
    for (int i = 1; i < simulation->scenario.tuner_count; i++)
        if (simulation->tuners[i].request_time < tuner->request_time)
            tuner = &simulation->tuners[i];
    struct board *board = nullptr;
    for (int i = 0; i < simulation->scenario.board_count; i++) {
        struct board *other = &simulation->boards[i];
        if (other->holder == NONE && other->available_time <= simulation->time &&
            (!board || other->available_time < board->available_time))
            board = other;
    }
    if (!board || isinf(tuner->request_time))
        return false;
    tuner->request_time = INFINITY;
    board->holder = (int)(tuner - simulation->tuners);
    scheduler_connect(tuner->scheduler, (int)(board - simulation->boards), simulation->time);
    return true;
}

static double find_next_event_time(const struct simulation *simulation)
{
    double time = simulation->time + TICK_SECONDS;
    for (int i = 0; i < simulation->scenario.board_count; i++) {
        const struct board *board = &simulation->boards[i];
        time = fmin(fmin(time, board->job_end_time), board->next_outage_time);
        if (board->available_time > simulation->time)
            time = fmin(time, board->available_time);
    }
    return time;
}

static void run_simulation(struct simulation *simulation, int seed)
{
    for (;;) {
        for (int i = 0; i < simulation->scenario.board_count; i++)
            update_board(simulation, i);
        int finished_count;
        do {
            finished_count = 0;
            for (int i = 0; i < simulation->scenario.tuner_count; i++) {
                update_tuner(simulation, &simulation->tuners[i]);
                finished_count += isinf(simulation->tuners[i].resume_time) != 0;
            }
        } while (grant_board(simulation));
        if (finished_count == simulation->scenario.tuner_count)
            return;
        simulation->time = find_next_event_time(simulation);
        if (simulation->time > HANG_SECONDS)
            assert_int_equal(seed, 0); /* reports the seed that hangs */
    }
}

struct statistics {
    int run_count, miss_count, correct_kernel_count, rejected_correct_count;
};

static void check_tuner(const struct simulation *simulation, const struct tuner *tuner,
                        struct statistics *statistics)
{
    double best_seconds = INFINITY;
    for (int i = 0; i < simulation->scenario.batch_count * simulation->scenario.batch_size; i++) {
        const struct kernel *kernel = &tuner->kernels[i];
        if (kernel->fault != KERNEL_CORRECT) {
            assert_true(kernel->recorded_seconds == 0);
            continue;
        }
        best_seconds = fmin(best_seconds, kernel->seconds);
        statistics->correct_kernel_count++;
        statistics->rejected_correct_count += kernel->recorded_seconds == 0;
    }
    statistics->run_count++;
    if (isfinite(best_seconds))
        statistics->miss_count +=
            !tuner->baseline || tuner->baseline->seconds > 1.02 * best_seconds;
    if (simulation->scenario.shares_process && tuner->baseline)
        assert_true(tuner->baseline->was_screened_in_isolation);
}

static struct statistics run_seeds(const char *title, int seed_count,
                                   struct scenario (*draw_scenario)(struct simulation *))
{
    const char *factor = getenv("SCHEDULER_SEED_FACTOR");
    seed_count *= factor ? (int)strtol(factor, nullptr, 10) : 1;
    struct statistics statistics = {};
    for (int seed = 1; seed <= seed_count; seed++) {
        struct simulation *simulation = create_simulation(seed);
        set_scenario(simulation, draw_scenario(simulation));
        run_simulation(simulation, seed);
        for (int i = 0; i < simulation->scenario.tuner_count; i++)
            check_tuner(simulation, &simulation->tuners[i], &statistics);
        free(simulation);
    }
    printf("%s: the winner is over 2%% slower than the best in %d of %d runs; %d of %d correct "
           "kernels failed\n",
           title, statistics.miss_count, statistics.run_count, statistics.rejected_correct_count,
           statistics.correct_kernel_count);
    return statistics;
}

/* Without a reference, a correct kernel can be outvoted while most boards are down. */
static void check_statistics(struct statistics statistics)
{
    assert_true(statistics.miss_count * 100 <= statistics.run_count);
    assert_true(statistics.rejected_correct_count * 2000 <= statistics.correct_kernel_count);
}

static struct scenario draw_unstable_farm(struct simulation *simulation)
{
    struct scenario scenario = {.outlier_probability = 0.02,
                                .kernel_fault_probability = 0.05,
                                .has_mixed_speeds = true,
                                .has_drains = true};
    scenario.board_count = 1 << draw_integer(simulation, 0, 4);
    scenario.tuner_count = draw_integer(simulation, 1, TUNERS_MAX);
    scenario.batch_size = 1 << draw_integer(simulation, 0, 6);
    scenario.batch_count = draw_integer(simulation, 1, BATCHES_MAX);
    scenario.noise = draw_uniform(simulation, 0.002, 0.03);
    scenario.drift_interval = draw_uniform(simulation, 5, 30);
    scenario.outage_interval = draw_uniform(simulation, 20, 100);
    return scenario;
}

static void test_winner_on_unstable_farm_is_within_2_percent(void **)
{
    check_statistics(run_seeds("unstable farm", 1000, draw_unstable_farm));
}

static struct scenario draw_full_batches(struct simulation *simulation)
{
    struct scenario scenario = draw_unstable_farm(simulation);
    scenario.batch_size = BATCH_MAX;
    scenario.batch_count = BATCHES_MAX;
    return scenario;
}

static void test_winner_of_full_batches_is_within_2_percent(void **)
{
    check_statistics(run_seeds("full batches", 300, draw_full_batches));
}

static struct scenario draw_faulty_boards(struct simulation *simulation)
{
    struct scenario scenario = {.noise = 0.005, .kernel_fault_probability = 0.1, .batch_count = 2};
    scenario.board_count = draw_integer(simulation, 2, BOARDS_MAX);
    scenario.faulty_board_count = draw_integer(simulation, 1, MIN(scenario.board_count - 1, 6));
    scenario.tuner_count = draw_integer(simulation, 1, 2);
    scenario.batch_size = draw_integer(simulation, 1, 16);
    return scenario;
}

static void test_faulty_boards_fail_no_correct_kernel(void **)
{
    check_statistics(run_seeds("faulty boards", 300, draw_faulty_boards));
}

static void test_only_kernel_failing_on_16_boards_ends_without_grace_period(void **)
{
    AUTO_FREE struct simulation *simulation = create_simulation(1);
    set_scenario(simulation, (struct scenario){BOARDS_MAX, 1, 1, 1});
    simulation->tuners[0].kernels[0].fault = KERNEL_CRASHES;
    run_simulation(simulation, 1);
    assert_true(simulation->tuners[0].kernels[0].recorded_seconds == 0);
}

static struct scenario draw_shared_process(struct simulation *simulation)
{
    struct scenario scenario = {1, 1, 32, 2, 0.005, .kernel_fault_probability = 0.1};
    scenario.board_count = draw_integer(simulation, 1, 4);
    scenario.shares_process = scenario.lacks_reference = true;
    return scenario;
}

static void test_corrupted_shared_process_fails_no_correct_kernel(void **)
{
    check_statistics(run_seeds("shared process", 200, draw_shared_process));
}

static struct scenario draw_vote(struct simulation *simulation)
{
    struct scenario scenario = {1, 1, 32, 1, 0.005, .kernel_fault_probability = 0.2};
    scenario.board_count = draw_integer(simulation, 1, 8);
    scenario.faulty_board_count = scenario.board_count > 4;
    scenario.lacks_reference = true;
    return scenario;
}

static void test_vote_without_reference_rejects_only_wrong_kernels(void **)
{
    check_statistics(run_seeds("vote", 200, draw_vote));
}

static struct simulation *run_uniform_batch(int seed, int board_count, double shortest_seconds)
{
    struct simulation *simulation = create_simulation(seed);
    set_scenario(simulation,
                 (struct scenario){board_count, 1, BATCH_MAX, 1, 0.003, .kernels_sleep = true});
    for (int i = 0; i < BATCH_MAX; i++)
        simulation->tuners[0].kernels[i].seconds =
            shortest_seconds * draw_uniform(simulation, 1, 3);
    run_simulation(simulation, seed);
    return simulation;
}

static void test_batch_on_one_device_takes_few_round_trips(void **)
{
    for (int seed = 1; seed <= 50; seed++) {
        AUTO_FREE struct simulation *simulation = run_uniform_batch(seed, 1, 0.001);
        assert_in_range(simulation->round_trip_count, BATCH_MAX / 3, BATCH_MAX * 2 / 3);
    }
}

static void test_batch_on_16_devices_scales(void **)
{
    double efficiency = 0;
    for (int seed = 1; seed <= 50; seed++) {
        AUTO_FREE struct simulation *serial = run_uniform_batch(seed, 1, 0.02);
        AUTO_FREE struct simulation *parallel = run_uniform_batch(seed, BOARDS_MAX, 0.02);
        efficiency += serial->time / parallel->time / BOARDS_MAX / 50;
    }
    printf("16 devices: %.0f%% of linear\n", 100 * efficiency);
    assert_true(efficiency > 0.88);
}

RUN_TESTS(TEST(test_winner_on_unstable_farm_is_within_2_percent),
          TEST(test_winner_of_full_batches_is_within_2_percent),
          TEST(test_faulty_boards_fail_no_correct_kernel),
          TEST(test_only_kernel_failing_on_16_boards_ends_without_grace_period),
          TEST(test_corrupted_shared_process_fails_no_correct_kernel),
          TEST(test_vote_without_reference_rejects_only_wrong_kernels),
          TEST(test_batch_on_one_device_takes_few_round_trips),
          TEST(test_batch_on_16_devices_scales))
