/* What the tracker recognises a server by when it reconnects. */
#pragma once

#include "protocol/tvm/server_report.h"
#include "roles/tracker/peer.h"

struct identity {
    const char *key;
    struct label name; /* not necessarily unique */
    struct label host; /* for recover-command; empty if it cannot be trusted */
    struct label address;
    const char *id;  /* of the server process; nullptr for an upstream server */
    bool is_proxied; /* so `address` is the proxy's, and identifies nothing */
};

/* Makes a peer's string printable, and truncates it at a character boundary. */
struct label make_label(const char *text);

/* For an rpcstack server. Returns false if the record or the report lacks a required member. */
bool identify_from_report(const struct peer *server, const struct server_report *report,
                          struct identity *identity);
/* For an upstream server, from its first offer. */
struct identity identify_from_offer(const struct peer *server, const struct put_message *put);
