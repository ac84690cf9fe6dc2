/* How a session ended. Logs, `status`, metrics and the tracker protocol use these names. */
#pragma once

enum session_outcome {
    OUTCOME_UNKNOWN, /* the server does not report outcomes, or the session has not ended */
    OUTCOME_COMPLETED,
    OUTCOME_DISCONNECTED,
    OUTCOME_CRASHED,
    OUTCOME_TIMEOUT,
    OUTCOME_IDLE,
    OUTCOME_KICKED,
    OUTCOME_STOPPED,
    OUTCOME_PROTOCOL_ERROR,
    OUTCOME_FAILED,      /* the session could not begin */
    OUTCOME_LOAD_FAILED, /* no module that the client sent could be loaded */
    OUTCOME_UNUSED,      /* the client never connected */
    OUTCOME_VANISHED,    /* the server or its board was lost during the session */
    OUTCOME_COUNT,
};

const char *outcome_get_name(enum session_outcome outcome);
/* Returns OUTCOME_UNKNOWN for nullptr and for a name that is not defined. */
enum session_outcome outcome_parse(const char *name);
