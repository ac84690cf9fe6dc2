/* Finds which user and program on this host are connected to a server. */
#pragma once

struct local_client {
    char account[260];
    char program[160]; /* NAME[PID]; empty if this user may not inspect the process */
};

/*
 * Returns false if no client of `server` is on this host. Both addresses are HOST:PORT. `client`
 * selects one of several, and may be nullptr or lack its port. The search takes milliseconds, so no
 * lease may wait for it.
 */
bool find_local_client(const char *server, const char *client, struct local_client *result);
