/*
 * Where a named stack is found: a socket, and a file that the stack keeps locked. Both are in a
 * directory that only its user can enter.
 */
#pragma once

/* This user's directory for sockets and logs, created if necessary, as a new string. */
char *get_runtime_directory();

struct name_claim {
    const char *name;
    int directory, lock, listener;
};

/* Fails if a stack of that name is running. */
int name_claim(const char *name, struct name_claim *claim);
/* False once the socket has been removed. */
bool name_is_reachable(const struct name_claim *claim);
void name_release(struct name_claim *claim);

/*
 * Fails as ERROR_NOT_RUNNING if nothing runs. `includes_system` also tries the stack that systemd
 * runs. No call on the socket blocks for longer than the timeout.
 */
int name_connect(const char *name, bool includes_system, double timeout);
