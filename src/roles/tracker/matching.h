/* Grants offers to requests, and withholds the offers of devices that must get no session. */
#pragma once

#include "roles/tracker/context.h"

/* Grants the queue's offers to its requests, for as long as it has both. */
void match_requests(struct queue *queue);
/* Withholds a new offer if its device requires that, and grants what can be granted. */
void match_new_offer(struct peer_offer *offer);
/* Call it after any change to a device: it withholds or restores the offers that this affects. */
void update_availability(struct device *device);

/* Grants this device to the client as soon as it is free. */
void start_targeted_lease(struct device *device, struct peer *client);
void cancel_targeted_lease(struct peer *client);
