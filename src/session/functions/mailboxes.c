/* Lets a client on this host exchange small packets through shared memory. */
#include "net/address.h"
#include "session/functions/functions.h"

/*
 * Takes the client's TCP port, and then what mailbox_pair_attach() needs. The port shows that the
 * connection is direct: a relay counts the packets that it forwards, so none may bypass it.
 */
static int attach_mailboxes(const struct invocation *call)
{
    struct connection *connection = &((struct session *)call->context)->connection;
    const struct value *args = call->args;
    union address peer = get_peer_address(connection->fd);
    bool is_direct = peer.any.sa_family != AF_UNIX && address_is_loopback(&peer) &&
                     address_get_port(&peer) == args[0].integer;
    if (is_direct && !connection->mailboxes)
        connection->mailboxes =
            mailbox_pair_attach((pid_t)args[1].integer, (int)args[2].integer, args[3].text);
    *call->result = INT_VALUE(connection->mailboxes != nullptr);
    return 0;
}

const struct native mailbox_functions[] = {
    {"rpcstack.attach_mailboxes", "iiis", attach_mailboxes},
    {},
};
