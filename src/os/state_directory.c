/* Follows the XDG base directory specification. */
#include "os/state_directory.h"

#include "base/error.h"

#include <pwd.h>

/* The specification says to ignore a relative path. */
static const char *get_absolute_path_variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value == '/' ? value : nullptr;
}

static char *get_user_directory(const char *variable, const char *default_in_home)
{
    const char *base = get_absolute_path_variable(variable);
    if (base)
        return format_string("%s/rpcstack", base);
    const char *home = get_absolute_path_variable("HOME");
    const struct passwd *user = home ? nullptr : getpwuid(geteuid());
    if (!home && !user)
        return fail_null("neither %s nor HOME is set to an absolute path", variable);
    return format_string("%s/%s/rpcstack", home ? home : user->pw_dir, default_in_home);
}

char *get_state_directory()
{
    return get_user_directory("XDG_STATE_HOME", ".local/state");
}

char *get_cache_directory()
{
    return get_user_directory("XDG_CACHE_HOME", ".cache");
}
