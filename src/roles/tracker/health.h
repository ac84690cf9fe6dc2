/*
 * Decides which devices of a key get no sessions, and for how long. It does no I/O and reads no
 * clock, and the cost of a session does not depend on the number of devices.
 *
 * A failure may be the candidate's and not the device's, so a device is compared with the others
 * of its key. A failure streak that their failure rate makes improbable marks it as a suspect,
 * which waits for some of their sessions before each retry, and so cannot consume trials by failing
 * fast. If it keeps failing between their successes, it is rested. One success clears it.
 */
#pragma once

#include "base/util.h"

enum session_result {
    RESULT_SUCCESS,
    RESULT_UNKNOWN, /* a session took place, but nothing shows that a module ran */
    RESULT_FAILURE,
    RESULT_UNUSED, /* the client never connected, perhaps because it could not */
};

enum health_state { HEALTH_GOOD, HEALTH_SUSPECT, HEALTH_RESTED };

struct health_counters {
    uint64_t session_count; /* without those of suspects */
    uint64_t success_count, unknown_count;
    uint64_t candidate_failure_count; /* failures after which the same device succeeded */
};

/* Exponentially decaying counts. A failure streak is included once a success has ended it. */
struct failure_history {
    double session_count, failure_count;
};

enum { RANK_COUNT = 32 };

/* The devices of one key. All zero is an empty group. */
struct health_group {
    struct health *suspects; /* in the order of their next review */
    size_t suspect_count;
    unsigned rank_counts[RANK_COUNT]; /* members by get_rank() */
    unsigned reviewed_best_rank;
    struct failure_history history; /* the sum over the members */
    struct health_counters counters;
    double last_good_start_time;
};

/* All zero, but for `group`, is a healthy device that is out of service. */
struct health {
    struct health_group *group;
    struct health *prev, *next; /* in the group's suspects */
    bool is_in_service, is_suspect;

    struct failure_history history;
    unsigned failure_streak;
    unsigned confirmed_count; /* failures as a suspect that followed another member's success */
    unsigned rest_count;
    bool is_streak_all_unused, is_retry_allowed;
    double last_failure_time;
    struct health_counters counters_at_first_failure, counters_at_last_failure;
};

void health_leave_group(struct health *health);
/* A device that is lost or drained is out of service, and cannot replace a suspect. */
void health_set_in_service(struct health *health, bool is_in_service);

void health_record_session(struct health *health, enum session_result result, double start_time,
                           double end_time);
/* Ends the current pause. */
void health_allow_retry(struct health *health);
void health_clear_failures(struct health *health);

/* HEALTH_GOOD, whatever its failures, unless a better device in service can replace it. */
enum health_state health_get_state(const struct health *health);
/* The time until which the device gets no session, or 0. Any change in the group may move it. */
double health_get_pause_end(const struct health *health);

/*
 * After a change to one member, recompute the pauses of this many results of
 * health_get_next_suspect(). That is all suspects if the group's best rank has changed. Otherwise
 * it is a constant number, so many broken devices share the retries of a few.
 */
size_t health_begin_review(struct health_group *group);
struct health *health_get_next_suspect(struct health_group *group);
