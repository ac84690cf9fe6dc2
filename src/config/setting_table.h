/* The table of settings, which defines the flags, the configuration keys and the help text. */
#pragma once

#include "config/settings.h"

/* Where a setting applies. A command or a section accepts the settings of some scopes. */
enum scope {
    FOR_TRACKER = 1 << 0,
    FOR_SERVER = 1 << 1,
    FOR_PROXY = 1 << 2,
    FOR_VARS = 1 << 3,
    FOR_WEB = 1 << 4,
    FOR_COMMAND_SERVER = 1 << 5, /* a [server] section with `command` */
    FOR_SUPERVISOR = 1 << 6,     /* every command that starts something */
    FOR_SERVICE = 1 << 7,        /* the same, except run */
    FOR_COMPOSING = 1 << 8,      /* up and run, which combine roles */
    FOR_READING = 1 << 9,        /* commands that read a configuration file */
    FOR_CONTROL = 1 << 10,       /* commands that query a running stack */
    FOR_STATUS = 1 << 11,
    FOR_CLIENT = 1 << 12, /* commands that query a tracker */
    FOR_DOCTOR = 1 << 13,
    FOR_RUN = 1 << 14,
    FOR_SHARDS = 1 << 15, /* `vars` and [vars], whose count is `shards` */
    FOR_EXPORT = 1 << 16,
    FOR_DRAIN = 1 << 17,
    FOR_EXEC = 1 << 18,
    FOR_TUNE = 1 << 19,
};

#define ANY_SCOPE (~0U)

struct setting {
    const char *name;
    const char *placeholder; /* names the value in the help; nullptr for a switch */
    int (*parse)(const struct setting *, const char *text, void *field);
    size_t offset;
    unsigned scope;
    const char *help;
    const char *default_text;   /* the default, if it is the same everywhere */
    long long minimum, maximum; /* for numbers */
    const char *separator;      /* for lists: a repeated flag adds to the list */
    bool accumulates;           /* a section's list adds to the stack's, and the flags' to both */
};

extern const struct setting setting_table[]; /* ends with a nullptr name */

/* Ignores letter case, and accepts '_' for '-'. */
const struct setting *setting_find(const char *name, size_t length);
/* Checks that `text` is a valid value of the setting `name`. */
int setting_check(const char *name, const char *text);
