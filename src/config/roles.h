/* The kinds of child that a stack is made of. */
#pragma once

#include "base/util.h"

/* In the order of starting. */
enum role_id {
    ROLE_TRACKER,
    ROLE_PROXY,
    ROLE_GATEWAY,
    ROLE_SERVER,
    ROLE_COMMAND_SERVER, /* a [server] section with a command */
    ROLE_VARS,
    ROLE_WEB,
    ROLE_COMMAND, /* run's */
    ROLE_COUNT,
};

struct role_kind {
    const char *name;
    unsigned scope;        /* of the settings of its section; 0 if it has none */
    bool has_section_name; /* its section is [KIND NAME], and there may be several */
    int port, port_end;    /* the default range when it is started by the command of its name */
};

extern const struct role_kind role_kinds[ROLE_COUNT];

/* The role of a section or a command, in any letter case. ROLE_COUNT if there is none. */
enum role_id find_role(const char *name);

static inline bool is_server_role(enum role_id role)
{
    return role == ROLE_SERVER || role == ROLE_COMMAND_SERVER;
}
