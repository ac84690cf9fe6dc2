/* Counts and logs sessions as they end. */
#include "roles/server/session_stats.h"

#include "base/log.h"
#include "base/strings.h"
#include "base/text.h"
#include "protocol/tvm/device_failures.h"

enum { LOG_LINES_MAX = 32 };

static struct {
    json_t *last_session;
    json_int_t session_count, outcome_counts[OUTCOME_COUNT];
    double free_since;
    struct device_failures failures;
} stats;

void session_stats_init()
{
    stats.free_since = get_monotonic_seconds();
}

void session_stats_record(const struct session_record *record)
{
    const char *id = record->params.id, *peer = record->params.peer.text;
    const char *text = record->text ? record->text : record->last_error;
    struct session_end end = {
        record->outcome,           outcome_is_failure(record->outcome) ? text : record->last_error,
        record->seconds,           record->load_count,
        record->failed_load_count, record->has_only_failed_calls};
    const char *outcome = outcome_get_name(session_end_get_outcome(&end));
    json_decref(stats.last_session);
    stats.last_session = session_end_encode(&end);
    stats.session_count++;
    stats.free_since = get_monotonic_seconds();
    stats.outcome_counts[session_end_get_outcome(&end)]++;
    device_failures_add_session(&stats.failures, &end);
    AUTO_STRINGS lines = split_string(text, "\n");
    bool is_error = text && record->outcome != OUTCOME_STOPPED;
    log_line(is_error ? LOG_WARNING : LOG_INFO,
             json_pack("{ss ss so ss}", "session", id, "peer", peer, "seconds",
                       json_from_seconds(record->seconds), "outcome", outcome),
             "session %s from %s: %s after %.3f s%s%s", id, peer, outcome, record->seconds,
             lines.count ? ": " : "", lines.count ? lines.items[0] : "");
    for (size_t i = 1; i < MIN(lines.count, LOG_LINES_MAX) && is_error; i++)
        log_line(LOG_WARNING, json_pack("{ss}", "session", id), "session %s: %s", id,
                 lines.items[i]);
}

void session_stats_record_unused_grant()
{
    device_failures_add_session(&stats.failures, &(struct session_end){OUTCOME_UNUSED});
}

void session_stats_describe(json_t *report)
{
    json_object_update_new(
        report,
        json_pack("{sI sO* so}", "sessions", stats.session_count, "last", stats.last_session,
                  "idle_seconds", json_from_seconds(get_monotonic_seconds() - stats.free_since)));
}

void session_stats_describe_totals(json_t *report)
{
    json_t *counts = json_object();
    for (enum session_outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        if (stats.outcome_counts[outcome] > 0)
            json_object_set_new(counts, outcome_get_name(outcome),
                                json_integer(stats.outcome_counts[outcome]));
    json_object_set_new(report, "outcomes", counts);
    device_failures_encode(&stats.failures, report);
}
