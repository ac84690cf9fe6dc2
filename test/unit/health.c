/* The resting policy, on simulated farms whose clients always have another trial to run. */
#include "unit.h"

#include "roles/tracker/health.h"

#include <math.h>

enum { BOARD_COUNT_MAX = 8, SEED_COUNT = 20 };

struct board {
    struct health health;
    enum session_result
        forced_result; /* the result of every session, unless it is RESULT_SUCCESS */
    bool is_upstream;  /* so that it reports no results */
    bool is_busy;
    enum session_result result;
    double start_time, end_time;
    unsigned trial_count;
};

struct farm {
    struct health_group group;
    struct board boards[BOARD_COUNT_MAX];
    size_t count;
    double good_seconds, failure_seconds, bad_fraction; /* of the candidates */
    unsigned seed;
    unsigned short random[3];
    double time;
    bool has_rested;
};

/* Not rand_r(), whose numbers differ between C libraries. */
static double get_random_fraction(struct farm *farm)
{
    return erand48(farm->random);
}

static void init_farm(struct farm *farm)
{
    farm->time = 1;
    farm->random[1] = (unsigned short)farm->seed;
    for (size_t i = 0; i < farm->count; i++) {
        farm->boards[i].health.group = &farm->group;
        health_set_in_service(&farm->boards[i].health, true);
    }
}

static void begin_trial(struct farm *farm, struct board *board)
{
    enum session_result result = board->forced_result != RESULT_SUCCESS ? board->forced_result
                                 : get_random_fraction(farm) < farm->bad_fraction ? RESULT_FAILURE
                                                                                  : RESULT_SUCCESS;
    double seconds = result == RESULT_SUCCESS ? farm->good_seconds : farm->failure_seconds;
    board->end_time = farm->time + seconds * (0.5 + get_random_fraction(farm));
    board->result = board->is_upstream ? RESULT_UNKNOWN : result;
    board->start_time = farm->time;
    board->is_busy = true;
    board->trial_count++;
}

static void run_trials(struct farm *farm, unsigned count)
{
    struct board *const end = farm->boards + farm->count;
    for (unsigned started_count = 0; started_count < count;) {
        double next = INFINITY;
        bool any_busy = false;
        for (struct board *board = farm->boards; board < end; board++)
            if (board->is_busy && board->end_time <= farm->time) {
                board->is_busy = false;
                health_record_session(&board->health, board->result, board->start_time, farm->time);
                farm->has_rested |= board->health.rest_count > 0;
            }
        for (struct board *board = farm->boards; board < end; board++) {
            double pause_end = health_get_pause_end(&board->health);
            if (!board->is_busy && pause_end <= farm->time) {
                begin_trial(farm, board);
                started_count++;
            }
            any_busy |= board->is_busy;
            next = MIN(next, board->is_busy ? board->end_time : pause_end);
        }
        assert_true(any_busy); /* a key is never left without a device */
        farm->time = next;
    }
}

static void test_broken_board_is_rested_and_takes_under_five_percent_of_trials(void **)
{
    enum { TRIAL_COUNT = 2000 };
    static const double seconds[] = {0.001, 0.02, 1, 10}, fractions[] = {0, 0.1, 0.3};
    for (unsigned seed = 0; seed < SEED_COUNT * COUNT(seconds) * COUNT(seconds); seed++) {
        struct farm farm = {.count = 2 + seed % 5,
                            .good_seconds = seconds[seed % 4],
                            .failure_seconds = seconds[seed / 4 % 4],
                            .bad_fraction = fractions[seed % 3],
                            .seed = seed};
        farm.boards[0].forced_result = seed % 7 ? RESULT_FAILURE : RESULT_UNUSED;
        init_farm(&farm);
        run_trials(&farm, TRIAL_COUNT);
        assert_in_range(farm.boards[0].trial_count, 1, TRIAL_COUNT / 20 - 1);
        if (farm.failure_seconds <= farm.good_seconds)
            assert_true(farm.boards[0].health.rest_count > 0);
    }
}

static void test_two_broken_boards_are_both_rested(void **)
{
    struct farm farm = {.count = 3, .good_seconds = 0.02, .failure_seconds = 0.001};
    farm.boards[0].forced_result = farm.boards[1].forced_result = RESULT_FAILURE;
    init_farm(&farm);
    run_trials(&farm, 1000);
    for (size_t i = 0; i < 2; i++) {
        assert_int_equal(health_get_state(&farm.boards[i].health), HEALTH_RESTED);
        assert_in_range(farm.boards[i].trial_count, 1, 25);
    }
}

static void test_candidate_failures_rest_no_board(void **)
{
    static const double fractions[] = {0.05, 0.2, 0.5, 0.8, 0.95, 1};
    for (unsigned seed = 0; seed < SEED_COUNT * COUNT(fractions); seed++) {
        struct farm farm = {.count = 2 + seed % 7,
                            .good_seconds = 1,
                            .failure_seconds = seed % 5 ? 0.001 : 10,
                            .bad_fraction = fractions[seed % COUNT(fractions)],
                            .seed = seed};
        farm.boards[0].is_upstream = seed % 11 == 0 && farm.bad_fraction < 0.9;
        init_farm(&farm);
        run_trials(&farm, 2000);
        farm.bad_fraction = farm.boards[0].is_upstream ? farm.bad_fraction
                                                       : 1; /* a task without valid candidates */
        run_trials(&farm, 500);
        assert_false(farm.has_rested);
    }
}

static void test_broken_board_beside_upstream_server_is_rested(void **)
{
    for (enum session_result forced_result = RESULT_FAILURE; forced_result <= RESULT_UNUSED;
         forced_result++) {
        struct farm farm = {.count = 2, .good_seconds = 0.1, .failure_seconds = 0.001};
        farm.boards[0].forced_result = forced_result;
        farm.boards[1].is_upstream = true;
        init_farm(&farm);
        run_trials(&farm, 1000);
        assert_int_equal(health_get_state(&farm.boards[0].health), HEALTH_RESTED);
        assert_in_range(farm.boards[0].trial_count, 1, 49);
    }
}

static void test_pause_doubles_and_ends_on_success_or_without_replacement(void **)
{
    struct farm farm = {.count = 2, .good_seconds = 0.01, .failure_seconds = 0.001};
    struct health *broken = &farm.boards[0].health, *other = &farm.boards[1].health;
    farm.boards[0].forced_result = RESULT_FAILURE;
    init_farm(&farm);
    double last_failure_time = 0, pause = 0;
    for (unsigned rest_count = 1; rest_count <= 6; rest_count++) {
        while (broken->rest_count < rest_count)
            run_trials(&farm, 1);
        assert_true(rest_count == 1 || broken->last_failure_time - last_failure_time > 1.9 * pause);
        pause = rest_count == 1 ? 0 : broken->last_failure_time - last_failure_time;
        last_failure_time = broken->last_failure_time;
    }
    health_set_in_service(other, false);
    assert_int_equal(health_get_state(broken), HEALTH_GOOD);
    assert_true(health_get_pause_end(broken) == 0);
    health_set_in_service(other, true);
    assert_true(health_get_pause_end(broken) > farm.time);

    farm.boards[0].forced_result = RESULT_SUCCESS;
    run_trials(&farm, 5000);
    assert_int_equal(health_get_state(broken), HEALTH_GOOD);
    assert_int_equal(farm.group.suspect_count, 0);
}

static void test_review_count_is_constant_when_all_devices_fail(void **)
{
    enum { ROUND_COUNT = 40 };
    static struct health devices[2500];
    struct health_group group = {};
    size_t review_count = 0;
    for (size_t i = 0; i < COUNT(devices); i++) {
        devices[i].group = &group;
        health_set_in_service(&devices[i], true);
    }
    for (size_t i = 0; i < ROUND_COUNT * COUNT(devices); i++) {
        health_record_session(&devices[i % COUNT(devices)], RESULT_FAILURE, (double)i, (double)i);
        review_count += health_begin_review(&group);
    }
    assert_int_equal(group.suspect_count, COUNT(devices));
    assert_in_range(review_count, 1, 5 * ROUND_COUNT * COUNT(devices));
    for (size_t i = 0; i < COUNT(devices); i++)
        assert_true(health_get_pause_end(&devices[i]) == 0);
}

RUN_TESTS(TEST(test_review_count_is_constant_when_all_devices_fail),
          TEST(test_broken_board_is_rested_and_takes_under_five_percent_of_trials),
          TEST(test_two_broken_boards_are_both_rested), TEST(test_candidate_failures_rest_no_board),
          TEST(test_broken_board_beside_upstream_server_is_rested),
          TEST(test_pause_doubles_and_ends_on_success_or_without_replacement))
