/* The rules for suspecting and resting a device. */
#include "roles/tracker/health.h"

#include <math.h>
#include <utlist.h>

enum { FAILURE_STREAK_MIN = 3, CONFIRMED_COUNT_MIN = 3, REVIEWS_PER_EVENT = 4 };

constexpr unsigned HISTORY_SESSIONS = 64;    /* the time constant of a failure_history */
constexpr double PEER_SESSION_COUNT_MIN = 8; /* to estimate the other devices' failure rate */

/* Bounds on the probability of a failure streak, if only candidates caused failures. */
constexpr double SUSPECT_PROBABILITY = 1e-3;
constexpr double REST_PROBABILITY = 1e-6;

/* A gap is a number of the other devices' sessions between two retries. */
constexpr double SUSPECT_GAP_MAX = 64;
constexpr double RESTED_GAP = 40; /* so retries cost at most 2.5% of the trials */
constexpr double SUSPECT_SECONDS = 0.5;
constexpr double SUSPECT_SECONDS_MAX = 60;
constexpr double REST_SECONDS = 1;
constexpr double REST_SECONDS_MAX = 300;
constexpr double REST_FACTOR_BELOW_GAP = 10; /* lengthens a rest while RESTED_GAP is not reached */

/* Lower is better. A member whose rank is RANK_COUNT or more replaces no other. */
static unsigned get_rank(const struct health *health)
{
    return !health->is_in_service ? RANK_COUNT : health->is_suspect ? health->failure_streak : 0;
}

static unsigned get_best_rank(const struct health_group *group)
{
    unsigned rank = 0;
    while (rank < RANK_COUNT && group->rank_counts[rank] == 0)
        rank++;
    return rank;
}

/* The only writer of these three members, so that the group's indexes stay consistent. */
static void set_condition(struct health *health, bool is_in_service, bool is_suspect,
                          unsigned failure_streak)
{
    struct health_group *group = health->group;
    if (get_rank(health) < RANK_COUNT)
        group->rank_counts[get_rank(health)]--;
    if (is_suspect && !health->is_suspect) {
        DL_APPEND(group->suspects, health);
        group->suspect_count++;
    } else if (!is_suspect && health->is_suspect) {
        DL_DELETE(group->suspects, health);
        group->suspect_count--;
    }
    health->is_in_service = is_in_service;
    health->is_suspect = is_suspect;
    health->failure_streak = failure_streak;
    if (get_rank(health) < RANK_COUNT)
        group->rank_counts[get_rank(health)]++;
}

static void set_history(struct health *health, struct failure_history history)
{
    health->group->history.session_count += history.session_count - health->history.session_count;
    health->group->history.failure_count += history.failure_count - health->history.failure_count;
    health->history = history;
}

void health_set_in_service(struct health *health, bool is_in_service)
{
    set_condition(health, is_in_service, health->is_suspect, health->failure_streak);
}

void health_leave_group(struct health *health)
{
    set_condition(health, false, false, 0);
    set_history(health, (struct failure_history){});
}

/* The rate leaves out open streaks, or two broken devices would make each other look normal. */
static bool is_streak_improbable(const struct health *health, unsigned failure_streak)
{
    struct failure_history reference = health->group->history;
    if (reference.session_count - health->history.session_count >= PEER_SESSION_COUNT_MIN) {
        reference.session_count -= health->history.session_count;
        reference.failure_count -= health->history.failure_count;
    }
    double failure_rate = (reference.failure_count + 0.05) / (reference.session_count + 1);
    return failure_streak >= FAILURE_STREAK_MIN &&
           pow(failure_rate, failure_streak) <= SUSPECT_PROBABILITY;
}

/* Uses only sessions that ended during the streak, since the candidates may have become worse. */
static bool should_rest(const struct health *health)
{
    const struct health_counters *first = &health->counters_at_first_failure;
    const struct health_counters *last = &health->counters_at_last_failure;
    double failure_count = (double)(last->candidate_failure_count - first->candidate_failure_count);
    double success_count = (double)(last->success_count - first->success_count);
    if (health->is_streak_all_unused) /* any session shows that clients do connect */
        success_count += (double)(last->unknown_count - first->unknown_count);
    double failure_rate = (failure_count + 1) / (failure_count + success_count + 2);
    /* A long session that began before the previous failure says nothing of current candidates. */
    bool has_recent_success = health->group->last_good_start_time > health->last_failure_time;
    return has_recent_success && health->confirmed_count >= CONFIRMED_COUNT_MIN &&
           pow(failure_rate, FAILURE_STREAK_MIN + health->confirmed_count) <= REST_PROBABILITY;
}

static uint64_t count_good_sessions(const struct health_counters *counters)
{
    return counters->success_count + counters->unknown_count;
}

static void record_failure(struct health *health, bool is_unused, double end_time)
{
    const struct health_counters *counters = &health->group->counters;
    if (health->failure_streak == 0) {
        health->counters_at_first_failure = *counters;
        health->is_streak_all_unused = true;
    } else if (health->is_suspect && count_good_sessions(counters) >
                                         count_good_sessions(&health->counters_at_last_failure)) {
        health->confirmed_count++;
    }
    health->is_streak_all_unused &= is_unused;
    health->counters_at_last_failure = *counters;
    health->is_retry_allowed = false;
    unsigned failure_streak = health->failure_streak + 1;
    bool is_suspect = health->rest_count > 0 || is_streak_improbable(health, failure_streak);
    set_condition(health, health->is_in_service, is_suspect, failure_streak);
    if (health_get_state(health) != HEALTH_GOOD && (health->rest_count > 0 || should_rest(health)))
        health->rest_count++;
    health->last_failure_time = end_time;
}

static void record_success(struct health *health)
{
    /* A rested device was broken and has been repaired. Any other streak was the candidates'. */
    unsigned failure_count = health->rest_count ? 0 : MIN(health->failure_streak, HISTORY_SESSIONS);
    double decay = pow(1 - 1.0 / HISTORY_SESSIONS, failure_count + 1);
    set_history(health, (struct failure_history){
                            health->history.session_count * decay + failure_count + 1,
                            health->history.failure_count * decay + failure_count,
                        });
    health->group->counters.candidate_failure_count += failure_count;
    health->group->counters.success_count++;
    health_clear_failures(health);
}

void health_record_session(struct health *health, enum session_result result, double start_time,
                           double end_time)
{
    struct health_group *group = health->group;
    if (result == RESULT_SUCCESS || result == RESULT_UNKNOWN)
        group->last_good_start_time = MAX(group->last_good_start_time, start_time);
    if (result == RESULT_UNKNOWN && health->is_streak_all_unused)
        health_clear_failures(health);
    group->counters.session_count += !health->is_suspect;
    if (result == RESULT_SUCCESS)
        record_success(health);
    else if (result == RESULT_UNKNOWN)
        group->counters.unknown_count += !health->is_suspect;
    else
        record_failure(health, result == RESULT_UNUSED, end_time);
}

void health_allow_retry(struct health *health)
{
    health->is_retry_allowed = true;
}

void health_clear_failures(struct health *health)
{
    health->confirmed_count = health->rest_count = 0;
    set_condition(health, health->is_in_service, false, 0);
}

enum health_state health_get_state(const struct health *health)
{
    if (!health->is_suspect)
        return HEALTH_GOOD;
    /*
     * A suspect with under half of this streak counts as a replacement: a few bad candidates can
     * make a good device a suspect, and that must not release a broken one.
     */
    unsigned best_rank = get_best_rank(health->group);
    if (best_rank == RANK_COUNT || 2 * best_rank >= health->failure_streak)
        return HEALTH_GOOD;
    return health->rest_count ? HEALTH_RESTED : HEALTH_SUSPECT;
}

double health_get_pause_end(const struct health *health)
{
    enum health_state state = health_get_state(health);
    if (state == HEALTH_GOOD || health->is_retry_allowed)
        return 0;
    double gap = (double)(health->group->counters.session_count -
                          health->counters_at_last_failure.session_count);
    if (state == HEALTH_RESTED) {
        double seconds = MIN(REST_SECONDS * pow(2, health->rest_count - 1), REST_SECONDS_MAX);
        return health->last_failure_time + seconds * (gap < RESTED_GAP ? REST_FACTOR_BELOW_GAP : 1);
    }
    if (gap >= MIN(pow(2, health->confirmed_count + 1), SUSPECT_GAP_MAX))
        return 0;
    return health->last_failure_time +
           MIN(SUSPECT_SECONDS * pow(4, health->confirmed_count), SUSPECT_SECONDS_MAX);
}

size_t health_begin_review(struct health_group *group)
{
    unsigned previous_rank = group->reviewed_best_rank;
    group->reviewed_best_rank = get_best_rank(group);
    return group->reviewed_best_rank != previous_rank
               ? group->suspect_count
               : MIN(group->suspect_count, REVIEWS_PER_EVENT);
}

struct health *health_get_next_suspect(struct health_group *group)
{
    struct health *suspect = group->suspects;
    DL_DELETE(group->suspects, suspect);
    DL_APPEND(group->suspects, suspect);
    return suspect;
}
