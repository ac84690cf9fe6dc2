/* A ring buffer with one sample per second. */
#include "roles/tracker/history.h"

#include "base/text.h"

static struct history_sample *get_current_sample(struct history *history)
{
    long long second = (long long)get_monotonic_seconds();
    struct history_sample *sample = &history->samples[second % HISTORY_SECONDS];
    if (sample->second != second)
        *sample = (struct history_sample){.second = second};
    return sample;
}

void history_record_grant(struct history *history, double wait_seconds)
{
    struct history_sample *sample = get_current_sample(history);
    sample->grant_count++;
    sample->wait_seconds += wait_seconds;
    history->total_grant_count++;
    history->total_wait_seconds += wait_seconds;
}

void history_record_pending(struct history *history, size_t pending_count)
{
    get_current_sample(history)->pending_count = pending_count;
}

json_t *history_encode(const struct history *history)
{
    json_t *pending_counts = json_array(), *mean_waits = json_array();
    long long latest = (long long)get_monotonic_seconds();
    for (long long second = MAX(latest - HISTORY_SECONDS + 1, 0); second <= latest; second++) {
        struct history_sample sample = history->samples[second % HISTORY_SECONDS];
        if (sample.second != second)
            sample = (struct history_sample){};
        json_array_append_new(pending_counts, json_integer((json_int_t)sample.pending_count));
        json_array_append_new(
            mean_waits, sample.grant_count
                            ? json_from_seconds(sample.wait_seconds / (double)sample.grant_count)
                            : json_null());
    }
    return json_pack("{so so sI so}", "pending", pending_counts, "wait_seconds", mean_waits,
                     "grants", (json_int_t)history->total_grant_count, "waited_seconds",
                     json_from_seconds(history->total_wait_seconds));
}
