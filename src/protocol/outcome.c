/* Converts session outcomes to and from their names. */
#include "protocol/outcome.h"

#include "base/util.h"

static const char *const names[OUTCOME_COUNT] = {
    [OUTCOME_UNKNOWN] = "unknown",
    [OUTCOME_COMPLETED] = "completed",
    [OUTCOME_DISCONNECTED] = "disconnected",
    [OUTCOME_CRASHED] = "crashed",
    [OUTCOME_TIMEOUT] = "timeout",
    [OUTCOME_IDLE] = "idle",
    [OUTCOME_KICKED] = "kicked",
    [OUTCOME_STOPPED] = "stopped",
    [OUTCOME_PROTOCOL_ERROR] = "protocol-error",
    [OUTCOME_FAILED] = "failed",
    [OUTCOME_LOAD_FAILED] = "load-failed",
    [OUTCOME_UNUSED] = "unused",
    [OUTCOME_VANISHED] = "vanished",
};

const char *outcome_get_name(enum session_outcome outcome)
{
    return names[outcome];
}

enum session_outcome outcome_parse(const char *name)
{
    for (enum session_outcome outcome = 0; name && outcome < OUTCOME_COUNT; outcome++)
        if (string_equal(names[outcome], name))
            return outcome;
    return OUTCOME_UNKNOWN;
}
