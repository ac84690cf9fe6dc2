/* The structures behind <rpcstack/session.h>. */
#pragma once

#include <rpcstack/session.h>

#include "client/session/blocking_calls.h"

struct rpcstack_session {
    struct session_client client;
    pid_t owner_pid;
    unsigned module_count;
    rpcstack_object *objects;
};

struct rpcstack_object {
    rpcstack_session *session;
    enum type type;
    int reference_count;
    uint64_t handle;             /* 0 for a tensor that the client has allocated */
    struct remote_tensor tensor; /* owns its shape */
    /* The server's time evaluator takes a module and a name, so a function retains them. */
    rpcstack_object *module;
    char *name; /* nullptr for a function that a call has returned */
    rpcstack_object *prev, *next;
};

/* Call it before the first check_session(). */
int track_forks();
/* Fails for nullptr, and in a forked child, whose requests would mix with its parent's. */
int check_session(const rpcstack_session *session);
/* Also checks the object's session. */
int check_object(const rpcstack_object *object, enum type type);

/* `tensor` is nullptr for other types. Its shape is copied. */
rpcstack_object *create_object(rpcstack_session *session, enum type type, uint64_t handle,
                               const struct remote_tensor *tensor);
/* Frees only the local memory. */
void destroy_object(rpcstack_object *object);
