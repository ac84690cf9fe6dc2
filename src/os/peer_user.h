/* Finds the owner of a TCP connection's other end, through the kernel's socket diagnostics. */
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

/* Both addresses are of one family. Fails unless the peer's end is an open socket on this host. */
int get_peer_user(const struct sockaddr *peer, const struct sockaddr *local, uid_t *uid);

struct socket_owner {
    uid_t uid;
    pid_t pid; /* 0 if the process is not visible, as with another user's */
    char program[32];
};

/* Finds a connection from this host to the server. Port 0 matches any. A linear search. */
int find_connection_owner(int from_port, const struct sockaddr *server, struct socket_owner *owner);
