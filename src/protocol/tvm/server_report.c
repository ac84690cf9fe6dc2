/* Decodes a server's report. */
#include "protocol/tvm/server_report.h"

#include "base/error.h"

int server_report_decode(json_t *members, struct server_report *report)
{
    *report = (struct server_report){};
    const char *state = nullptr;
    json_t *runtime = nullptr, *last_session = nullptr; /* a board's runtime is null until login */
    int is_proxied = false, is_leaving = false, is_stopping = false;
    json_error_t error;
    if (json_unpack_ex(
            members, &error, 0, "{s?s s?s s?s s?o s?s s?i s?s s?b s?b s?b s?s s?s s?F s?I s?o}",
            "id", &report->id, "name", &report->name, "board", &report->board, "runtime", &runtime,
            "trouble", &report->trouble, "supervisor", &report->supervisor_pid, "state", &state,
            "proxied", &is_proxied, "leaving", &is_leaving, "stopping", &is_stopping, "session",
            &report->session_id, "holder", &report->holder, "idle_seconds", &report->idle_seconds,
            "sessions", &report->session_count, "last", &last_session) < 0)
        return fail("invalid server report: %s", error.text);
    report->runtime = json_string_value(runtime);
    report->state = device_state_parse(state);
    report->is_proxied = is_proxied;
    report->is_leaving = is_leaving;
    report->is_stopping = is_stopping;
    report->idle_seconds = MIN(MAX(report->idle_seconds, 0), 1e9);
    report->has_last_session = last_session;
    return last_session ? session_end_decode(last_session, &report->last_session) : 0;
}
