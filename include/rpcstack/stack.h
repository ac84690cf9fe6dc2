/* Starts a TVM RPC tracker and servers from a C or C++ program. See librpcstack(3). */
#ifndef RPCSTACK_STACK_H
#define RPCSTACK_STACK_H

#include <rpcstack/error.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rpcstack rpcstack;

/*
 * Returns once each server has registered or failed to start, or NULL if none has registered.
 * `flags` are those of `rpcstack up`, ended by NULL, or are NULL. The stack ends with this process,
 * whichever thread started it.
 */
RPCSTACK_API rpcstack *rpcstack_start(const char *const flags[]);

/* The tracker's address and the servers' key. The strings last until rpcstack_stop(). */
RPCSTACK_API const char *rpcstack_host(const rpcstack *stack);
RPCSTACK_API int rpcstack_port(const rpcstack *stack);
RPCSTACK_API const char *rpcstack_key(const rpcstack *stack);

/* Returns when every process of the stack has exited, and frees `stack`, which may be NULL. */
RPCSTACK_API void rpcstack_stop(rpcstack *stack);

#ifdef __cplusplus
}
#endif
#endif
