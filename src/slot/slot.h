/* A slot runs a server's sessions, one at a time, on this machine or on a board. */
#pragma once

#include "config/settings.h"
#include "protocol/outcome.h"

#include <jansson.h>
#include <sys/types.h>

struct session_params {
    char id[9];
    struct label peer;
    double timeout, idle_timeout; /* in seconds, as the client requested them; 0 for none */
};

/* A session that has ended. Its strings are borrowed. */
struct session_record {
    struct session_params params;
    enum session_outcome outcome;
    const char *text; /* the error sent to the client, or nullptr */
    double seconds;
    unsigned load_count, failed_load_count; /* of modules */
    const char *last_error;                 /* of the last load or call that failed, or nullptr */
    bool has_only_failed_calls;             /* it called a module's functions, and each failed */
};

struct slot_handlers {
    void (*on_change)(); /* is_free(), has_session() or get_error() may have changed */
    void (*on_session_end)(const struct session_record *record);
    void (*on_fatal_error)(); /* the slot cannot work; the error message says why */

    /* Only a remote slot calls these. */
    void (*on_unreachable)();                  /* it keeps trying to reach the board */
    void (*on_start_phase)(const char *phase); /* why it has not yet been free, or "" */
    void (*on_start_delay)(); /* repeated during one-time work that is slow, but not stuck */

    /* Optional, for a caller that relays a local slot. Each replaces an action of the slot. */
    void (*on_client_release)(enum session_outcome outcome, const char *text);
    bool (*on_output)(const char *data, size_t size); /* a worker's; returning false pauses it */
};

struct slot {
    int (*open)(const struct settings *settings, const struct slot_handlers *handlers);
    bool (*is_free)();
    bool (*has_session)();
    /* Why the board is unreachable, or nullptr. */
    const char *(*get_error)();
    /* Takes ownership of a connection whose handshake is complete. */
    void (*serve_client)(int client_fd, const struct session_params *params);
    /* Ends the session, if there is one. `text` is the client's error, or nullptr. */
    void (*abort_session)(enum session_outcome outcome, const char *text);
    /* Adds the runtime, and the session if there is one, to a device's report. */
    void (*describe)(json_t *report);
    /* For each child process that has been reaped. */
    void (*handle_exit)(pid_t pid, int wait_status);
    /* Ends the session and all its processes, and then the event loop. */
    void (*close)();
};

/* The smaller of the client's idle timeout and --idle-timeout, or 0 if neither is set. */
double session_get_idle_timeout(const struct session_params *params,
                                const struct settings *settings);
char *session_format_idle_error(const struct session_params *params,
                                const struct settings *settings);
/* The same for the client's session timeout and --max-session. */
double session_get_timeout(const struct session_params *params, const struct settings *settings);
char *session_format_timeout_error(const struct session_params *params,
                                   const struct settings *settings);

void session_describe(json_t *report, const struct session_params *params, double held_seconds,
                      double idle_seconds);
