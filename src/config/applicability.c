/* The rules for settings that are in a role's scope, but depend on its other settings. */
#include "config/applicability.h"

#include "base/strings.h"
#include "config/board.h"

static bool is_one_of(const struct setting *setting, const char *names)
{
    AUTO_STRINGS list = split_string(names, " ");
    return strings_contain(&list, setting->name);
}

bool setting_is_requested(const struct setting *setting, const struct settings *settings)
{
    const char *text = raw_settings_get(&settings->raw, setting->name);
    if (!setting->placeholder)
        return *(const bool *)((const char *)settings + setting->offset);
    if (string_equal(setting->name, "port"))
        return settings->port != 0;
    return text &&
           (*text || string_equal(setting->name, "allow")); /* an empty list is a restriction */
}

static const char *explain_for_command_server(const struct setting *setting,
                                              const struct child_context *context)
{
    if (string_equal(setting->name, "allow"))
        return "a server that `command` starts decides itself who may connect; set allow in "
               "[tracker] and the other sections instead";
    if (is_one_of(setting, "port port-end") && !context->has_own_port)
        return "a `command` server gets a port from the kernel, unless its own section sets port";
    if (is_one_of(setting, "keep-alive custom-addr runtime work-dir data-dir keep keep-all "
                           "load-library idle-timeout"))
        return "a server that `command` starts takes only the options in that command";
    return nullptr;
}

static const char *explain_for_server(const struct setting *setting,
                                      const struct settings *settings,
                                      const struct child_context *context)
{
    if (settings->command)
        return explain_for_command_server(setting, context);
    if (settings->through_proxy && is_one_of(setting, "port-end allow custom-addr"))
        return "a server with through-proxy does not listen; set it on the proxy";
    if (settings->through_proxy && context->is_single_role &&
        string_equal(setting->name, "tracker"))
        return "with through-proxy, the proxy registers the server; set it on the proxy";
    if (settings->keep && !has_board(settings) && string_equal(setting->name, "work-dir"))
        return "sessions work in the directory that keep names";
    return nullptr;
}

const char *explain_ignored_setting(const struct setting *setting, const struct settings *settings,
                                    const struct child_context *context)
{
    const char *reason =
        context->role == ROLE_SERVER ? explain_for_server(setting, settings, context) : nullptr;
    if (reason)
        return reason;
    if (string_equal(setting->name, "port-end") && raw_settings_has_value(&settings->raw, "port") &&
        settings->port == 0)
        return "with port 0, the kernel chooses the port";
    if (string_equal(setting->name, "custom-addr") && !context->has_tracker)
        return "only a tracker passes that address to clients, and none is set";
    if (string_equal(setting->name, "recover-after") && !settings->recover_command)
        return "recover-command is not set";
    if (string_equal(setting->name, "allow-origin") &&
        raw_settings_has_value(&settings->raw, "web-port") && settings->web_port == 0)
        return "with web-port 0, there is no WebSocket";
    if (string_equal(setting->name, "example-rpc"))
        return "the proxy serves no example page";
    return nullptr;
}

const char *explain_missing_role(const struct setting *setting)
{
    if (setting->scope & FOR_WEB)
        return setting->scope & FOR_SERVER ? "the stack starts nothing that listens"
                                           : "the stack has no web page; add --web";
    if (setting->scope & FOR_SERVER)
        return "the stack starts no server";
    if (setting->scope & FOR_VARS)
        return "the stack starts no variable service; add --vars";
    return "the stack starts no tracker";
}
