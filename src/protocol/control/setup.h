/* The supervisor's first message to a child. */
#pragma once

#include "base/strings.h"
#include "config/raw_settings.h"
#include "net/bind.h"

struct setup {
    char *name;
    struct settings settings;
    int64_t open_files; /* the soft limit that the stack was started with */
    int port;           /* its assigned port, or its port before a restart; or 0 */

    bool drained; /* for a server */
    struct ports
        *reserved_ports;   /* a server that binds its own port must avoid these; or nullptr */
    bool held_data;        /* a shard held variables before its restart */
    struct endpoint proxy; /* for the gateway */

    /* For a user's command. */
    struct strings argv, variables;
    double grace, join_timeout;
    bool shares_key;
};

/* The descriptor is the child's listener, or the original standard error for run's command, or -1.
 */
int setup_send(int channel, const struct setup *setup, int passed_fd);
int setup_receive(int channel, struct setup *setup, int *passed_fd);
void setup_clear(struct setup *setup);
