/*
 * Keeps one device registered with a tracker, rpcstack's or TVM's, and offered while it is free. It
 * reconnects indefinitely, and replaces a match key that was granted but not used.
 */
#pragma once

#include "protocol/tvm/tracker_link.h"

struct registration;

struct registration_handlers {
    /* Sets `advertised`, from the local address of a new link. A failure counts as a lost link. */
    int (*set_address)(struct registration *, const union address *local);
    /* Optional: the tracker has acknowledged an offer. */
    void (*on_offered)(struct registration *);
    /* Returns a new object with the members of a server_report. */
    json_t *(*create_report)(struct registration *);
    /* Optional: the tracker cannot be reached, and the error has changed. */
    void (*on_tracker_unavailable)();
    /* Optional: a client was granted the device, and never connected. */
    void (*on_unused)();
};

struct registration {
    const struct registration_handlers *handlers;
    const char *key;
    struct endpoint advertised; /* with an empty host, the tracker takes the link's source */

    struct tracker_link link;
    ev_timer poll_timer, unused_timer;
    char id[17];
    char *match_key; /* nullptr unless it was sent to the tracker */
    char *withdrawn_key;
    bool is_offered;
    unsigned unused_streak; /* consecutive grants whose client never connected */
    char *last_error;       /* why the tracker is unavailable; logged once */
};

void registration_start(struct registration *registration, const struct endpoint *tracker,
                        const char *key, const struct registration_handlers *handlers);
void registration_stop(struct registration *registration);

/* For `set_address`: the custom address, or else the listener's if the tracker could not infer it.
 */
void registration_advertise(struct registration *registration, const struct endpoint *custom,
                            const union address *listener, const union address *local);

/* Offers the device under a new match key. */
void registration_offer(struct registration *registration);
/* Withdraws the offer, if there is one, and sends the device's report. */
void registration_withdraw(struct registration *registration);
/* True, once, for the current match key. */
bool registration_claim(struct registration *registration, const char *match_key);
