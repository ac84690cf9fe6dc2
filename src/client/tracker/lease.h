/* Leases one device, and opens a session on it. */
#pragma once

#include "client/session/session_client.h"

struct lease_options {
    struct endpoint tracker;
    const char *key;
    int priority;
    double timeout; /* for the grant; may be INFINITY */
    /* Optional. Called once the wait has lasted a second, and whenever its reason changes. */
    void (*report_wait)(const char *reason);
};

/*
 * Blocks while the key's devices are busy. Fails if the tracker is unreachable, or has no device of
 * the key for ten seconds. Sets options.key. The client must be closed even if this fails.
 */
int open_leased_session(struct session_client *client, const struct lease_options *lease,
                        struct session_options options);
