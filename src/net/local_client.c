/* Looks up the user and program that own a connection. */
#include "net/local_client.h"

#include "base/text.h"
#include "net/address.h"
#include "os/peer_user.h"

#include <pwd.h>
#include <stdio.h>

bool find_local_client(const char *server, const char *client, struct local_client *result)
{
    struct endpoint destination, source = {};
    *result = (struct local_client){};
    if (endpoint_parse(server, &destination) < 0 || (client && endpoint_parse(client, &source) < 0))
        return false;
    struct addresses addresses = resolve_endpoint(&destination, true);
    struct socket_owner owner;
    if (addresses.count == 0 ||
        find_connection_owner(source.port, &addresses.items[0].any, &owner) < 0)
        return false;
    const struct passwd *user = getpwuid(owner.uid);
    AUTO_FREE char *account = user ? escape_prefix(user->pw_name, sizeof result->account / 4 - 1)
                                   : format_string("%u", owner.uid);
    AUTO_FREE char *program = escape_text(owner.program);
    snprintf(result->account, sizeof result->account, "%s", account);
    if (owner.pid)
        snprintf(result->program, sizeof result->program, "%s[%d]", program, owner.pid);
    return true;
}
