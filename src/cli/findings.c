/* Writes the results of `doctor` as text or as JSON. */
#include "cli/findings.h"

#include "base/error.h"
#include "base/text.h"

#include <stdio.h>

void findings_open(struct findings *findings, const char *tracker, bool as_json)
{
    *findings = (struct findings){.as_json = as_json,
                                  .devices = json_array(),
                                  .steps = json_array(),
                                  .step_start_time = get_monotonic_seconds()};
    findings->subject = findings->document =
        json_pack("{ss ss so so}", "tracker", tracker, "result", "ok", "steps", findings->steps,
                  "devices", findings->devices);
    if (!as_json)
        printf("tracker %s\n", tracker);
}

void findings_begin_device(struct findings *findings, const char *key, const char *name,
                           const char *address)
{
    findings->steps = json_array();
    findings->subject = json_pack("{ss ss? ss? ss so}", "key", key, "name", name, "address",
                                  address, "result", "ok", "steps", findings->steps);
    json_array_append_new(findings->devices, findings->subject);
    findings->step_start_time = get_monotonic_seconds();
    bool shows_address = name && !string_equal(name, address);
    AUTO_FREE char *title =
        format_string("key %s%s%s%s%s", key, name ? ", device " : "", name ? name : "",
                      shows_address ? " at " : "", shows_address ? address : "");
    AUTO_FREE char *escaped_title = escape_text(title);
    if (!findings->as_json)
        puts(escaped_title);
}

static void set_result(struct findings *findings, const char *result, const char *reason)
{
    json_object_update_new(findings->subject,
                           json_pack("{ss ss}", "result", result, "reason", reason));
}

int findings_add_step(struct findings *findings, const char *step, int status)
{
    double seconds = get_monotonic_seconds() - findings->step_start_time;
    AUTO_FREE char *error = status < 0 ? escape_text(get_error_message()) : nullptr;
    json_array_append_new(findings->steps,
                          json_pack("{ss sb sf}", "step", step, "ok", !error, "seconds", seconds));
    if (error)
        set_result(findings, "failed", error);
    findings->has_failed |= status < 0;
    if (!findings->as_json && error)
        printf("  %-9s FAILED: %s\n", step, error);
    else if (!findings->as_json)
        printf("  %-9s ok %8.2f ms\n", step, seconds * 1e3);
    fflush(stdout);
    findings->step_start_time = get_monotonic_seconds();
    return status;
}

void findings_set_target(struct findings *findings, const char *text)
{
    json_auto_t *target = json_loads(text, 0, nullptr);
    if (!json_is_object(target))
        return;
    json_object_set(findings->subject, "target", target);
    AUTO_FREE char *line = check_allocation(json_dumps(target, JSON_COMPACT | JSON_ENSURE_ASCII));
    if (!findings->as_json)
        printf("  %-9s %s\n", "target", line);
}

void findings_skip_device(struct findings *findings, const char *reason)
{
    set_result(findings, "skipped", reason);
    if (!findings->as_json)
        printf("  not tried: %s\n", reason);
}

int findings_close(struct findings *findings)
{
    if (findings->has_failed)
        json_object_set_new(findings->document, "result", json_string("failed"));
    if (findings->as_json) {
        json_dumpf(findings->document, stdout, JSON_REAL_PRECISION(6));
        putchar('\n');
    }
    json_decref(findings->document);
    return findings->has_failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
