/* The options of ssh and adb, and bootstrap.sh as their last argument. */
#include "board/host/login_command.h"

#include "base/buffer.h"

static const char script[] = {
#embed "bootstrap.sh" suffix(, 0)
};

static bool continues_on_next_line(const char *line)
{
    static const char *const endings[] = {"{", "&&", "; do", "; then", "else"};
    for (size_t i = 0; i < COUNT(endings); i++)
        if (ends_with(line, endings[i]))
            return true;
    return false;
}

/* csh allows no newline within quotes. The result holds no text of the user's. */
static char *format_remote_command(const char *token)
{
    AUTO_STRINGS lines = split_string(script, "\n");
    struct buffer joined = {};
    for (size_t i = 0; i < lines.count; i++) {
        const char *line = lines.items[i] + strspn(lines.items[i], " ");
        if (*line == '#')
            continue;
        buffer_append(&joined, line, strlen(line));
        buffer_append(&joined, continues_on_next_line(line) ? " " : ";", 1);
    }
    char *command = format_string("exec sh -c '%.*s' %s", (int)buffer_size(&joined),
                                  buffer_data(&joined), token);
    buffer_clear(&joined);
    return command;
}

static void add_words(struct strings *command, const char *text)
{
    AUTO_STRINGS words = split_string(text, " ");
    strings_extend(command, &words);
}

struct strings login_command_create(const struct settings *settings, const char *token,
                                    bool is_interactive)
{
    struct strings command = {};
    if (settings->ssh) {
        /* Uploaded code must not get the user's keys or display, and no port may be opened. */
        add_words(&command, "ssh -T -a -x -e none -o ClearAllForwardings=yes -o RemoteCommand=none "
                            "-o ServerAliveInterval=5 -o ServerAliveCountMax=3");
        /* Use an existing master, but never become one that the user's other logins depend on. */
        add_words(&command, "-o ControlMaster=no");
        add_words(&command, is_interactive || getenv("SSH_ASKPASS") ? "--" : "-o BatchMode=yes --");
        strings_add(&command, settings->ssh);
    } else if (settings->adb) {
        add_words(&command, "adb -s");
        strings_add(&command, settings->adb);
        add_words(&command, "shell -T");
    } else {
        AUTO_FREE char *via_command = format_string("%s \"$1\"", settings->via);
        add_words(&command, "/bin/sh -c");
        strings_add(&command, via_command);
        strings_add(&command, "via");
    }
    AUTO_FREE char *remote_command = format_remote_command(token);
    strings_add(&command, remote_command);
    return command;
}
