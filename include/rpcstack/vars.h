/* The client of rpcstack's variable service. See rpcstack_vars(3). */
#ifndef RPCSTACK_VARS_H
#define RPCSTACK_VARS_H

#include <dlpack/dlpack.h>
#include <rpcstack/error.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rpcstack_vars rpcstack_vars;

enum { RPCSTACK_LEVELS_MAX = 4, RPCSTACK_DIMENSIONS_MAX = 8 };

/* In a spec, 0 means that the member is omitted. This is an explicit zero. */
#define RPCSTACK_ZERO (-0.0)

typedef struct {
    DLTensor tensor;    /* compact, and on the CPU */
    const int64_t *ids; /* NULL, or for sparse rows one for each of tensor.shape[0] */
    /* Optional: each level divides the next, and the last divides dimension 0, into sequences. */
    int levels;
    const int64_t *offsets[RPCSTACK_LEVELS_MAX];
    size_t offset_counts[RPCSTACK_LEVELS_MAX];
} rpcstack_var;

typedef struct {
    int is_table;                 /* then the declared tensor is one row */
    const char *rule;             /* "assign" (or NULL), "sgd", "adagrad" or "adam" */
    double rate;                  /* every rule but "assign" needs one */
    double beta1, beta2, epsilon; /* by default 0.9, 0.999 and 1e-8 */
    double scale;                 /* initial values are uniform in [-scale, scale) */
    uint64_t seed;
} rpcstack_var_spec;

typedef struct {
    char name[256];
    const char *endpoint;   /* if it was declared at a named one, or NULL */
    rpcstack_var_spec spec; /* with the rate that is now in effect */
    DLDataType dtype;
    int ndim;
    int64_t shape[RPCSTACK_DIMENSIONS_MAX]; /* of a table, that of one row */
    int64_t rows;                           /* that a table stores */
} rpcstack_var_info;

/*
 * Connects to every shard. NULL endpoints, a negative rank and 0 ranks are each taken from the
 * environment. `timeout` is for this, and the default for later calls; 0 means 120 seconds.
 */
RPCSTACK_API rpcstack_vars *rpcstack_vars_open(const char *endpoints, int rank, int ranks,
                                               double timeout);
/* A read-only handle without a rank. It takes no part in barriers. */
RPCSTACK_API rpcstack_vars *rpcstack_vars_observe(const char *endpoints, double timeout);
/* The process's own handle, opened from the environment by the first call. */
RPCSTACK_API rpcstack_vars *rpcstack_vars_instance(void);
/* Cancels outstanding calls. Without a prior complete, the other trainers see this as a death. */
RPCSTACK_API void rpcstack_vars_close(rpcstack_vars *vars);
/* Fails every call, also one in which another thread waits. The handle must still be closed. */
RPCSTACK_API void rpcstack_vars_interrupt(rpcstack_vars *vars);

/* From now on calls copy their inputs instead of borrowing them. Outputs are still borrowed. */
RPCSTACK_API void rpcstack_vars_copy_inputs(rpcstack_vars *vars);

RPCSTACK_API int rpcstack_vars_rank(const rpcstack_vars *vars);
RPCSTACK_API int rpcstack_vars_ranks(const rpcstack_vars *vars);
/* The endpoint of a shard, or NULL past the last. */
RPCSTACK_API const char *rpcstack_vars_endpoint(const rpcstack_vars *vars, int shard);
/* The shards' step at opening, plus this trainer's batch barriers since. */
RPCSTACK_API int64_t rpcstack_vars_step(rpcstack_vars *vars);

/*
 * These return at once: 0, or -1 for bad arguments. Their tensors' memory, and the variables that
 * get and prefetch fill in, are borrowed until wait returns.
 *
 * A NULL endpoint means the shard that a dense variable's name hashes to, all shards for a barrier
 * or a table's declaration, and for rows the shard of each id. A timeout of 0 means the handle's.
 */
RPCSTACK_API int rpcstack_vars_declare(rpcstack_vars *vars, const char *endpoint, const char *name,
                                       const rpcstack_var *first, const rpcstack_var_spec *spec,
                                       double timeout);
RPCSTACK_API int rpcstack_vars_send(rpcstack_vars *vars, const char *endpoint, const char *name,
                                    const rpcstack_var *gradient, double timeout);
RPCSTACK_API int rpcstack_vars_load(rpcstack_vars *vars, const char *endpoint, const char *name,
                                    const rpcstack_var *values, double timeout);
RPCSTACK_API int rpcstack_vars_set_rate(rpcstack_vars *vars, const char *endpoint, const char *name,
                                        double rate, double timeout);
RPCSTACK_API int rpcstack_vars_get(rpcstack_vars *vars, const char *endpoint, const char *name,
                                   rpcstack_var *value, double timeout);
RPCSTACK_API int rpcstack_vars_prefetch(rpcstack_vars *vars, const char *endpoint, const char *name,
                                        const rpcstack_var *ids, rpcstack_var *rows,
                                        double timeout);
RPCSTACK_API int rpcstack_vars_batch_barrier(rpcstack_vars *vars, const char *endpoint,
                                             double timeout);
RPCSTACK_API int rpcstack_vars_fetch_barrier(rpcstack_vars *vars, const char *endpoint,
                                             double timeout);

/* Waits for every outstanding call. Returns 0, or -1 for the first failure since the last wait. */
RPCSTACK_API int rpcstack_vars_wait(rpcstack_vars *vars);
/* Waits at most `seconds`, and returns how many calls are still outstanding. */
RPCSTACK_API size_t rpcstack_vars_poll(rpcstack_vars *vars, double seconds);

/* The rest include a wait. Checkpoint returns the step that every shard has saved, or -1. */
RPCSTACK_API int64_t rpcstack_vars_checkpoint(rpcstack_vars *vars, double timeout);
RPCSTACK_API int rpcstack_vars_complete(rpcstack_vars *vars, double timeout);
/* Returns how many variables there are, or -1. *list is sorted by name; free() it. */
RPCSTACK_API int64_t rpcstack_vars_variables(rpcstack_vars *vars, rpcstack_var_info **list,
                                             double timeout);
/* Returns a table's stored rows by ascending id, in one allocation; free() *table. */
RPCSTACK_API int rpcstack_vars_export(rpcstack_vars *vars, const char *endpoint, const char *name,
                                      rpcstack_var **table, double timeout);

#ifdef __cplusplus
}
#endif
#endif
