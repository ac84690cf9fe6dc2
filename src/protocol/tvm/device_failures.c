/* Classifies session outcomes by kind of failure, and retains the last error. */
#include "protocol/tvm/device_failures.h"

#include "base/error.h"
#include "base/text.h"

enum { ERROR_LENGTH_MAX = 300 };

static const struct {
    enum failure_kind kind;
    const char *default_error; /* nullptr if the outcome is no failure */
} outcome_failures[OUTCOME_COUNT] = {
    [OUTCOME_CRASHED] = {FAILURE_CRASH, "a session crashed"},
    [OUTCOME_TIMEOUT] = {FAILURE_TIMEOUT, "a session timed out"},
    [OUTCOME_UNUSED] = {FAILURE_UNUSED, "a client was granted the device, but never connected"},
    [OUTCOME_FAILED] = {FAILURE_OTHER, "a session could not begin"},
    [OUTCOME_VANISHED] = {FAILURE_OTHER, "the device was lost during a session"},
};

static char *escape_first_line(const char *text)
{
    return escape_prefix(text, MIN(strcspn(text, "\n"), ERROR_LENGTH_MAX));
}

json_t *session_end_encode(const struct session_end *end)
{
    AUTO_FREE char *error = end->error ? escape_first_line(end->error) : nullptr;
    return json_pack("{ss ss* so sI so* so*}", "outcome", outcome_get_name(end->outcome), "error",
                     error, "seconds", json_from_seconds(end->seconds), "loads", end->load_count,
                     "failed_loads",
                     end->failed_load_count ? json_integer(end->failed_load_count) : nullptr,
                     "ran_nothing", end->all_calls_failed ? json_true() : nullptr);
}

int session_end_decode(json_t *members, struct session_end *end)
{
    *end = (struct session_end){};
    const char *outcome;
    int all_calls_failed = false;
    json_error_t error;
    if (json_unpack_ex(members, &error, 0, "{ss s?s s?F s?I s?I s?b}", "outcome", &outcome, "error",
                       &end->error, "seconds", &end->seconds, "loads", &end->load_count,
                       "failed_loads", &end->failed_load_count, "ran_nothing",
                       &all_calls_failed) < 0)
        return fail("invalid report of a session's end: %s", error.text);
    end->outcome = outcome_parse(outcome);
    end->failed_load_count = MIN(MAX(end->failed_load_count, 0), INT32_MAX);
    end->all_calls_failed = all_calls_failed;
    return 0;
}

bool session_end_all_loads_failed(const struct session_end *end)
{
    return end->failed_load_count > 0 && end->load_count <= 0;
}

enum session_outcome session_end_get_outcome(const struct session_end *end)
{
    bool has_client_left =
        end->outcome == OUTCOME_COMPLETED || end->outcome == OUTCOME_DISCONNECTED;
    return has_client_left && session_end_all_loads_failed(end) ? OUTCOME_LOAD_FAILED
                                                                : end->outcome;
}

bool outcome_is_failure(enum session_outcome outcome)
{
    return outcome_failures[outcome].default_error;
}

const char *failure_kind_get_name(enum failure_kind kind)
{
    static const char *const names[FAILURE_KIND_COUNT] = {"load", "crash", "timeout", "unused",
                                                          "other"};
    return names[kind];
}

bool device_failures_add_session(struct device_failures *failures, const struct session_end *end)
{
    const char *default_error = outcome_failures[end->outcome].default_error;
    if (!default_error && !end->failed_load_count && !end->all_calls_failed)
        return false;
    failures->counts[FAILURE_LOAD] += end->failed_load_count;
    if (default_error || end->all_calls_failed)
        failures->counts[default_error ? outcome_failures[end->outcome].kind : FAILURE_OTHER]++;
    device_failures_set_error(failures, end->error      ? end->error
                                        : default_error ? default_error
                                                        : "a module did not load");
    return true;
}

void device_failures_set_error(struct device_failures *failures, const char *error)
{
    free(failures->last_error);
    failures->last_error = escape_first_line(error);
    failures->last_error_time = get_monotonic_seconds();
}

void device_failures_encode(const struct device_failures *failures, json_t *device)
{
    json_t *counts = json_object();
    for (enum failure_kind kind = 0; kind < FAILURE_KIND_COUNT; kind++)
        json_object_set_new(counts, failure_kind_get_name(kind),
                            json_integer(failures->counts[kind]));
    json_t *age = failures->last_error
                      ? json_from_seconds(get_monotonic_seconds() - failures->last_error_time)
                      : nullptr;
    json_object_update_new(device, json_pack("{so ss? so?}", "failures", counts, "last_error",
                                             failures->last_error, "last_error_seconds", age));
}
