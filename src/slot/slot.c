/* The timeouts and the report of a session, for both kinds of slot. */
#include "slot/slot.h"

#include "base/text.h"

/* TVM's clients choose the exception's type by this prefix. */
#define TIMEOUT_ERROR "RPCSessionTimeoutError: "

static double choose_timeout(double requested, double limit)
{
    return limit > 0 && (requested == 0 || requested > limit) ? limit : requested;
}

double session_get_idle_timeout(const struct session_params *params,
                                const struct settings *settings)
{
    return choose_timeout(params->idle_timeout, settings->idle_timeout);
}

char *session_format_idle_error(const struct session_params *params,
                                const struct settings *settings)
{
    double timeout = session_get_idle_timeout(params, settings);
    return format_string(TIMEOUT_ERROR "Your session was idle for %gs: that is %s.", timeout,
                         timeout == settings->idle_timeout ? "this server's --idle-timeout"
                                                           : "the idle timeout that it requested");
}

double session_get_timeout(const struct session_params *params, const struct settings *settings)
{
    return choose_timeout(params->timeout, settings->max_session);
}

char *session_format_timeout_error(const struct session_params *params,
                                   const struct settings *settings)
{
    double timeout = session_get_timeout(params, settings);
    return format_string(TIMEOUT_ERROR "Your %.15gs session has expired%s", timeout,
                         timeout == settings->max_session
                             ? ": that is this server's --max-session."
                             : "; a larger session_timeout would give it longer.");
}

void session_describe(json_t *report, const struct session_params *params, double held_seconds,
                      double idle_seconds)
{
    json_object_update_new(report, json_pack("{ss ss so so}", "session", params->id, "holder",
                                             params->peer.text, "held_seconds",
                                             json_from_seconds(held_seconds), "idle_seconds",
                                             json_from_seconds(idle_seconds)));
}
