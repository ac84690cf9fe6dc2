/* The table of roles. */
#include "config/roles.h"

#include "config/raw_settings.h"

const struct role_kind role_kinds[ROLE_COUNT] = {
    [ROLE_TRACKER] = {"tracker", FOR_TRACKER, false, 9190, 9199},
    [ROLE_SERVER] = {"server", FOR_SERVER | FOR_COMMAND_SERVER, true, 9090, 9199},
    [ROLE_PROXY] = {"proxy", FOR_PROXY, false, 9090, 9199},
    [ROLE_VARS] = {"vars", FOR_VARS | FOR_SHARDS, true, 9290, 9399},
    [ROLE_WEB] = {"web", FOR_WEB, false, 9190, 12345},
    [ROLE_GATEWAY] = {"gateway", 0, false, 8888, 8988},
    [ROLE_COMMAND_SERVER] = {"server"},
    [ROLE_COMMAND] = {"command"},
};

enum role_id find_role(const char *name)
{
    enum role_id role = 0;
    while (role < ROLE_COUNT &&
           !(role_kinds[role].scope && strcasecmp(name, role_kinds[role].name) == 0))
        role++;
    return role;
}
