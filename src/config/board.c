/* Refuses settings for a board that contradict each other, or that could be read as commands. */
#include "config/board.h"

#include "base/error.h"
#include "base/strings.h"
#include "base/text.h"

/* ssh may put a destination into the shell command of a ProxyCommand. */
static int check_destination(const char *setting, const char *text)
{
    AUTO_FREE char *escaped = escape_text(text);
    if (*text == '-' || strstr(text, "@-") || text[strcspn(text, " '\"`$\\;&|<>(){}")] ||
        !string_equal(escaped, text))
        return fail("%s: '%s' could be read as an option or as shell; to give options, write the "
                    "whole command with via",
                    setting, escaped);
    return 0;
}

const char *get_board_host(const struct settings *settings)
{
    const char *user_end = settings->ssh ? strrchr(settings->ssh, '@') : nullptr;
    return user_end ? user_end + 1 : settings->ssh ? settings->ssh : settings->adb;
}

bool is_same_board(const struct settings *a, const struct settings *b)
{
    const char *one = a->via ? a->via : get_board_host(a);
    const char *other = b->via ? b->via : get_board_host(b);
    return one && other && string_equal(one, other);
}

int check_board(const struct settings *settings)
{
    if (!!settings->via + !!settings->ssh + !!settings->adb + !!settings->command > 1)
        return fail("give only one of via, ssh, adb and command");
    if (settings->via && !settings->via[strspn(settings->via, " \t\n")])
        return fail("via: the command is blank");
    AUTO_STRINGS runtimes = split_string(settings->runtime, "\n");
    for (size_t i = 0; i < runtimes.count; i++)
        if (skip_prefix(runtimes.items[i], "board:") && !has_board(settings))
            return fail("runtime: %s names a directory on a board, so it needs via, ssh or adb",
                        runtimes.items[i]);
    return settings->ssh   ? check_destination("ssh", settings->ssh)
           : settings->adb ? check_destination("adb", settings->adb)
                           : 0;
}
