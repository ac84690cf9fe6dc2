/* The interface of a request handler, and the conditions that handlers wait for. */
#pragma once

#include "vars/server/job.h"

enum readiness { REQUEST_REJECTED = -1, REQUEST_READY, REQUEST_WAITING };

struct handler {
    enum operation operation;
    enum {
        ACCESS_BEFORE_HELLO,
        ACCESS_WHILE_OPENING,
        ACCESS_READ, /* for trainers and observers */
        ACCESS_TRAINER,
    } access;
    /* Optional. Called until it stops waiting, before the payload is read. */
    enum readiness (*prepare)(struct connection *);
    /* Optional. Called after the payload is read. Without shard_send_reply(), the reply is empty.
     */
    int (*execute)(struct connection *);
};

/* Each is terminated by OPERATION_NONE. */
extern const struct handler opening_handlers[], variable_handlers[], job_handlers[];

/* A request of a later step than the shard's waits for the other trainers. */
enum readiness wait_for_step(struct connection *connection);
/* The same for a request that contributes to its step, which must still be able to complete. */
enum readiness wait_for_open_step(struct connection *connection);
/* A lower rank that may still give the initial value of the request's variable, or nullptr. */
const struct trainer *find_awaited_declarer(const struct connection *connection);
